// What one rank has to move, as the owner of some experts and as the holder of some replicas.
//
// Between an owner and a holder, items go tile by tile, and within a tile by the owner's place and then the
// holder's. Owners and holders may work in that same order, whichever rank is at the other end, and wait
// for each item: the earliest unfinished tile never waits for a later one.
#pragma once

#include "protocol/balancing/place_table.h"

namespace epccl {

class Transfers {
 public:
  static constexpr int kNone = PlaceTable::kNone;

  struct Piece {
    int spare;  // among this rank's
    uint32_t tile;
  };

  EPCCL_HD static uint32_t bytesFor(const Replicas& shape) {
    return roundUp(2 * (2 * shape.ranks + 2 + shape.spares + shape.localExperts), 16);
  }

  EPCCL_HD Transfers(const PlaceTable& table, int rank, TeamMemory memory)
      : table_(table),
        shape_(table.shape),
        rank_(rank),
        given_(memory.take<int16_t>(shape_.ranks)),
        firstHeld_(memory.take<int16_t>(shape_.ranks + 1)),
        held_(memory.take<int16_t>(shape_.spares)),
        sources_(memory.take<int16_t>(1 + shape_.localExperts)) {}

  // The table's quotas become each replica's position among those of its holder from the same owner.
  template <class Team>
  EPCCL_HD void list(Team team) const {
    table_.link(team);
    team.forEach(shape_.ranks + 1, [&](int peer) {
      firstHeld_[peer] = countBelow(rank_, shape_.firstPlace(peer), 0);
      if (peer == shape_.ranks) return;
      given_[peer] = static_cast<int16_t>(countBelow(peer, shape_.firstPlace(rank_ + 1), 0) -
                                          countBelow(peer, shape_.firstPlace(rank_), 0));
    });
    team.forEach(shape_.entries(), [&](int entry) {
      const int holder = entry / shape_.spares;
      const int place = shape_.placeOfEntry(entry);
      const int owner = ownerOf(entry);
      if (owner == kNone || (owner != rank_ && holder != rank_)) return;
      const int position = countBelow(holder, table_.home[table_.expertAt[place]], place);
      table_.quota[place] = position - countBelow(holder, shape_.firstPlace(owner), 0);
      if (holder == rank_) held_[position] = static_cast<int16_t>(spareAt(place));
    });
    team.forEach(1, [&](int /*index*/) {
      int16_t count = 0;
      EPCCL_ROLLED
      for (int local = 0; local < shape_.localExperts; ++local) {
        if (firstReplicaOf(local) != kNone) sources_[++count] = static_cast<int16_t>(local);
      }
      sources_[0] = count;
    });
  }

  EPCCL_HD int ownerOf(int entry) const { return ownerAt(shape_.placeOfEntry(entry)); }

  // ---- As an owner. Its sources are its places that have replicas.
  EPCCL_HD int sources() const { return sources_[0]; }
  EPCCL_HD int source(int index) const { return sources_[1 + index]; }
  EPCCL_HD int firstReplicaOf(int local) const { return table_.next[shape_.firstPlace(rank_) + local]; }
  EPCCL_HD int replicaAfter(int place) const { return table_.next[place]; }
  EPCCL_HD int holderOf(int place) const { return shape_.rankAt(place); }
  EPCCL_HD int spareAt(int place) const { return place - shape_.firstSpare(holderOf(place)); }
  EPCCL_HD uint32_t givenTo(int holder) const { return given_[holder]; }
  EPCCL_HD uint32_t itemOf(int place, uint32_t tile) const {
    return tile * givenTo(holderOf(place)) + table_.quota[place];
  }

  // ---- As a holder.
  EPCCL_HD uint32_t held() const { return firstHeld_[shape_.ranks]; }
  EPCCL_HD int heldSpare(uint32_t index) const { return held_[index]; }
  EPCCL_HD int ownerOfSpare(int spare) const { return ownerAt(shape_.firstSpare(rank_) + spare); }
  EPCCL_HD uint32_t itemOfSpare(int spare, uint32_t tile) const {
    return tile * heldFor(ownerOfSpare(spare)) + table_.quota[shape_.firstSpare(rank_) + spare];
  }
  EPCCL_HD uint32_t heldFor(int owner) const { return firstHeld_[owner + 1] - firstHeld_[owner]; }
  EPCCL_HD Piece pieceOf(int owner, uint32_t item) const {
    return {held_[firstHeld_[owner] + item % heldFor(owner)], item / heldFor(owner)};
  }

 private:
  EPCCL_HD int ownerAt(int place) const {
    const int expert = table_.expertAt[place];
    return expert != kNone ? shape_.rankAt(table_.home[expert]) : kNone;
  }

  // A holder's replicas that come before the one in `place` whose owner has it in `home`.
  EPCCL_HD int16_t countBelow(int holder, int home, int place) const {
    int16_t count = 0;
    EPCCL_ROLLED
    for (int spare = shape_.firstSpare(holder); spare < shape_.firstPlace(holder + 1); ++spare) {
      const int expert = table_.expertAt[spare];
      if (expert != kNone && (table_.home[expert] < home || (table_.home[expert] == home && spare < place)))
        ++count;
    }
    return count;
  }

  const PlaceTable table_;  // a copy, since a kernel keeps an object that points into itself in local memory
  const Replicas& shape_;
  int rank_;
  int16_t* const given_;      // [R] replicas of our experts on each rank
  int16_t* const firstHeld_;  // [R + 1] in held_, for each owner
  int16_t* const held_;       // [S] our spare places, in the order of their items
  int16_t* const sources_;    // their number, then [L]
};

}  // namespace epccl
