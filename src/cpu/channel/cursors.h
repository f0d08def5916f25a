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

struct AlwaysReady {
  bool operator()(int /*peer*/, uint32_t /*item*/) const { return true; }
};

// Stages items for several peers. `fill(peer, item, record)` writes one, and returns false if it has none to
// write. It is called only once `isReady(peer, item)`.
template <class Fill, class IsReady = AlwaysReady>
class RingWriter {
 public:
  RingWriter(Step& step, Fill fill, IsReady isReady = {}) : step_(step), fill_(fill), isReady_(isReady) {}

  // Stages the items that need no credit, unless the call's first half has. Any that is not ready is
  // deferred.
  void open(int peer, const Ring& ring, uint32_t items) {
    if (step_.membership().isEvicted(peer)) return;
    const uint32_t free = min(items, ring.depth());
    for (uint32_t item = 0; step_.common().half != Half::kSecond && item < free; ++item)
      isReady_(peer, item) ? stage(peer, ring, item) : deferred_.push_back({{peer, item, item + 1}, ring});
    if (free < items) cursors_.push_back({{peer, free, items}, ring});
  }

  // Those go in whatever order they become ready.
  void advanceDeferred(Round& round) { advance(deferred_, round); }

  void advance(Round& round) {
    advanceDeferred(round);
    advance(cursors_, round);
  }

 private:
  void advance(std::vector<RingCursor>& cursors, Round& round) {
    advanceEach(step_, cursors, round, [&](const RingCursor& cursor) {
      if (step_.membership().isEvicted(cursor.peer) || !cursor.ring.hasRoom(cursor.next))
        return cursor.ring.reader();
      if (!isReady_(cursor.peer, cursor.next)) return step_.rank();
      stage(cursor.peer, cursor.ring, cursor.next);
      return Round::kNobody;
    });
  }

  void stage(int peer, const Ring& ring, uint32_t item) {
    ring.announce(item, fill_(peer, item, ring.record(item)));
  }

  Step& step_;
  Fill fill_;
  IsReady isReady_;
  std::vector<RingCursor> cursors_;
  std::vector<RingCursor> deferred_;  // of one item each
};

}  // namespace epccl::cpu
