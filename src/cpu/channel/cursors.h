// How far the items to or from one peer have got.
#pragma once

#include <vector>

#include "cpu/channel/ring.h"

namespace epccl::cpu {

struct Cursor {
  int peer;
  uint32_t next;
  uint32_t end;
};

struct RingCursor : Cursor {
  Ring ring;
};

// Tries the next item of each cursor. `move(cursor)` moves it and returns Round::kNobody, or else returns the
// rank that it awaits. Finished cursors are dropped, so a round costs in proportion to those still busy.
template <class AnyCursor, class Move>
void advanceEach(Step& step, std::vector<AnyCursor>& cursors, Round& round, Move move) {
  for (AnyCursor& cursor : cursors) {
    if (const int awaited = move(cursor); awaited == Round::kNobody) {
      ++cursor.next;
      round.progressed = true;
    } else if (step.membership().givesUpOn(awaited)) {
      cursor.next = cursor.end;
    } else {
      round.await(awaited);
    }
  }
  std::erase_if(cursors, [](const Cursor& cursor) { return cursor.next == cursor.end; });
  if (!cursors.empty()) round.await(step.rank());
}

// Stages items for several peers. `fill(peer, item, record)` writes one, and returns false if it has none to
// write.
template <class Fill>
class RingWriter {
 public:
  RingWriter(Step& step, Fill fill) : step_(step), fill_(fill) {}

  // Stages the items that need no credit, unless the call's first half has.
  void open(int peer, const Ring& ring, uint32_t items) {
    if (step_.membership().isEvicted(peer)) return;
    const uint32_t free = min(items, ring.depth());
    for (uint32_t item = 0; step_.common().half != Half::kSecond && item < free; ++item)
      stage(peer, ring, item);
    if (free < items) cursors_.push_back({{peer, free, items}, ring});
  }

  void advance(Round& round) {
    advanceEach(step_, cursors_, round, [&](const RingCursor& cursor) {
      if (step_.membership().isEvicted(cursor.peer) || !cursor.ring.hasRoom(cursor.next))
        return cursor.ring.reader();
      stage(cursor.peer, cursor.ring, cursor.next);
      return Round::kNobody;
    });
  }

 private:
  void stage(int peer, const Ring& ring, uint32_t item) {
    ring.announce(item, fill_(peer, item, ring.record(item)));
  }

  Step& step_;
  Fill fill_;
  std::vector<RingCursor> cursors_;
};

}  // namespace epccl::cpu
