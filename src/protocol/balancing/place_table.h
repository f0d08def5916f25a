// Which expert is where, read from the caller's tables and checked.
#pragma once

#include "protocol/balancing/calls.h"
#include "protocol/balancing/team.h"

namespace epccl {

class PlaceTable {
 public:
  static constexpr int kNone = -1;

  EPCCL_HD static uint32_t bytesFor(const Replicas& shape) {
    return roundUp(4 * (1 + shape.places()) + 2 * (shape.experts + 2 * shape.places() + shape.ranks), 16);
  }

  EPCCL_HD PlaceTable(const Replicas& replicas, TeamMemory memory)
      : shape(replicas),
        hash(memory.take<uint32_t>(1)),
        quota(memory.take<int32_t>(shape.places())),
        home(memory.take<int16_t>(shape.experts)),
        expertAt(memory.take<int16_t>(shape.places())),
        next(memory.take<int16_t>(shape.places())),
        node(memory.take<int16_t>(shape.ranks)) {}

  // It leaves the spare places empty.
  template <class Team>
  EPCCL_HD void readOwners(Team team, FoundFault& fault) const {
    const bool isPlaced = shape.placement != nullptr;
    int32_t* claim = quota;
    team.forEach(shape.places(), [&](int place) {
      expertAt[place] = next[place] = kNone;
      claim[place] = INT32_MAX;
      if (place == 0) *hash = 0;
    });
    team.forEach(shape.experts, [&](int expert) {
      const int32_t target = shape.owners.targetOf(expert, 0, shape.placement, fault);
      const int place = target != kUnrouted ? placeOfTarget(target, shape.placesARank()) : kNone;
      home[expert] = static_cast<int16_t>(place);
      if (!isPlaced) {
        expertAt[place] = static_cast<int16_t>(expert);
      } else if (place != kNone) {
        team.lower(claim[place], expert);
        team.add(*hash, placementHash(expert, place));
      }
    });
    if (!isPlaced) return;
    team.forEach(shape.experts, [&](int expert) {
      if (home[expert] == kNone) return;
      if (claim[home[expert]] == expert) {
        expertAt[home[expert]] = static_cast<int16_t>(expert);
      } else {
        fault.note(FaultKind::kSharedPlace, shape.placement[expert], expert);
        home[expert] = kNone;
      }
    });
  }

  // It leaves out the entries that are equal in `held`, if there is one.
  template <class Team>
  EPCCL_HD void readReplicas(Team team, const int32_t* held, FoundFault& fault) const {
    team.forEach(shape.entries(), [&](int entry) {
      const int32_t expert = shape.table[entry];
      if (expert < kNone || expert >= shape.experts) return fault.note(FaultKind::kBadReplica, expert, entry);
      if (expert == kNone || home[expert] == kNone || (held != nullptr && held[entry] == expert)) return;
      expertAt[shape.placeOfEntry(entry)] = static_cast<int16_t>(expert);
      team.add(*hash, placementHash(shape.experts + entry, expert));
    });
  }

  // Makes `next` from `expertAt`.
  template <class Team>
  EPCCL_HD void link(Team team) const {
    team.forEach(shape.places(), [&](int place) {
      const int expert = expertAt[place];
      const int after = expert == kNone ? shape.places() : home[expert] == place ? kNone : place;
      int found = kNone;
      EPCCL_ROLLED
      for (int rank = shape.ranks - 1; rank >= 0 && shape.firstPlace(rank + 1) > after; --rank) {
        EPCCL_ROLLED
        for (int spare = shape.firstPlace(rank + 1) - 1; spare >= shape.firstSpare(rank); --spare)
          found = spare > after && expertAt[spare] == expert ? spare : found;
      }
      next[place] = static_cast<int16_t>(found);
    });
  }

  EPCCL_HD bool hasReplicas(int expert) const { return home[expert] != kNone && next[home[expert]] != kNone; }
  EPCCL_HD bool isLive(int place) const { return node[shape.rankAt(place)] != kNone; }

  // An expert's rows fill its places' quotas in turn.
  EPCCL_HD int placeOfRow(int expert, int32_t row) const {
    int place = expert != kNone ? home[expert] : kNone;
    for (; place != kNone && next[place] != kNone && row >= quota[place]; place = next[place])
      row -= quota[place];
    return place;
  }

  const Replicas& shape;
  uint32_t* const hash;     // of what was read, on which ranks must agree
  int32_t* const quota;     // [places]
  int16_t* const home;      // [E] the owner's place
  int16_t* const expertAt;  // [places]
  int16_t* const next;      // [places] an expert's places are a list: its home, then its replicas in order
  int16_t* const node;      // [R] kNone for a rank that is lost. The engine fills it.
};

}  // namespace epccl
