// How far the items to or from one peer have got.
#pragma once

#include <vector>

#include "cpu/channel/ring.h"

namespace epccl::cpu {

struct Stream {
  int peer;
  uint32_t next;
  uint32_t end;
};

struct RingStream : Stream {
  Ring ring;
};

// Tries the next item of each stream. `move(stream)` moves it and returns Round::kNobody, or else returns the
// rank that it awaits. Finished streams are dropped, so a round costs in proportion to those still busy.
template <class AnyStream, class Move>
void advanceEach(Step& step, std::vector<AnyStream>& streams, Round& round, Move move) {
  for (AnyStream& stream : streams) {
    if (const int awaited = move(stream); awaited == Round::kNobody) {
      ++stream.next;
      round.progressed = true;
    } else if (step.givesUpOn(awaited)) {
      stream.next = stream.end;
    } else {
      round.await(awaited);
    }
  }
  std::erase_if(streams, [](const Stream& stream) { return stream.next == stream.end; });
  if (!streams.empty()) round.await(streams.front().peer);
}

// Stages streams of items. `fill(peer, item, record)` writes one, and returns false if it has none to write.
template <class Fill>
class StreamWriter {
 public:
  StreamWriter(Step& step, Fill fill) : step_(step), fill_(fill) {}

  // Stages the items that need no credit, unless the call's first half has.
  void open(int peer, const Ring& ring, uint32_t items) {
    if (step_.isEvicted(peer)) return;
    const uint32_t free = min(items, ring.depth());
    for (uint32_t item = 0; step_.common().half != Half::kSecond && item < free; ++item)
      stage(peer, ring, item);
    if (free < items) streams_.push_back({{peer, free, items}, ring});
  }

  void advance(Round& round) {
    advanceEach(step_, streams_, round, [&](const RingStream& stream) {
      if (step_.isEvicted(stream.peer) || !stream.ring.hasRoom(stream.next)) return stream.ring.reader();
      stage(stream.peer, stream.ring, stream.next);
      return Round::kNobody;
    });
  }

 private:
  void stage(int peer, const Ring& ring, uint32_t item) {
    ring.announce(item, fill_(peer, item, ring.record(item)));
  }

  Step& step_;
  Fill fill_;
  std::vector<RingStream> streams_;
};

}  // namespace epccl::cpu
