// Chooses replicas and quotas, so that no rank has much more than the mean load.
#pragma once

#include "protocol/balancing/place_table.h"

namespace epccl {

// A load in 32 bits: 26 of them under a shift. So a rank's loads are one tile, however long they have grown.
inline constexpr int kLoadBits = 26;
inline constexpr int64_t kMaxLoad = int64_t{1} << 40;
EPCCL_HD uint32_t packLoad(uint64_t load) {
  uint32_t shift = 0;
  while (load >> shift >> kLoadBits != 0) ++shift;
  return shift << kLoadBits | static_cast<uint32_t>(load >> shift);
}
EPCCL_HD uint64_t unpackLoad(uint32_t word) {
  return uint64_t{word & ((1U << kLoadBits) - 1)} << (word >> kLoadBits);
}

EPCCL_HD uint32_t packGivenLoad(const BalanceCall& call, int expert, FoundFault& fault) {
  const int64_t load = call.givenLoad[expert];
  if (load < 0 || load > kMaxLoad) fault.note(FaultKind::kBadLoad, load, expert);
  return packLoad(min(max<int64_t>(load, 0), kMaxLoad));
}

class Planner {
 public:
  static constexpr int kNone = PlaceTable::kNone;
  static constexpr int kAllNodes = -2;

  EPCCL_HD static uint32_t bytesFor(const Replicas& shape) {
    return roundUp(6 * shape.ranks + 2 * shape.entries(), 16);
  }

  // `loads` is [E], over all ranks, and adds up to less than 2^31. For rebalance() it is packed instead.
  EPCCL_HD Planner(const PlaceTable& table, uint32_t* loads, TeamMemory memory)
      : table_(table),
        shape_(table.shape),
        loads_(loads),
        rankLoad_(memory.take<int32_t>(shape_.ranks)),
        free_(memory.take<int16_t>(shape_.ranks)),
        kept_(memory.take<int16_t>(shape_.entries())) {}

  // Notes which of the table's replicas can be built on: those that `wanted(expert)`, on live ranks that have
  // no other copy. start() then puts them back.
  template <class Team, class Wanted>
  EPCCL_HD void keep(Team team, Wanted wanted) const {
    team.forEach(shape_.entries(), [&](int entry) {
      const int rank = entry / shape_.spares;
      const int place = shape_.placeOfEntry(entry);
      const int expert = table_.expertAt[place];
      bool keeps = expert != kNone && table_.node[rank] != kNone && wanted(expert);
      for (int other = shape_.firstPlace(rank); keeps && other < place; ++other)
        keeps = table_.expertAt[other] != expert;
      kept_[entry] = static_cast<int16_t>(keeps ? expert : kNone);
    });
  }

  // Gives all rows to their owners.
  template <class Team>
  EPCCL_HD void start(Team team, bool fromKept) const {
    if (fromKept) {
      team.forEach(shape_.entries(),
                   [&](int entry) { table_.expertAt[shape_.placeOfEntry(entry)] = kept_[entry]; });
      table_.link(team);
    }
    team.forEach(shape_.places(), [&](int place) {
      const int expert = table_.expertAt[place];
      table_.quota[place] = expert != kNone && table_.home[expert] == place ? loads_[expert] : 0;
    });
    team.forEach(shape_.ranks, [&](int rank) {
      uint32_t load = 0;
      for (int place = shape_.firstPlace(rank); place < shape_.firstSpare(rank); ++place)
        load += table_.quota[place];
      rankLoad_[rank] = static_cast<int32_t>(load);
    });
  }

  EPCCL_HD bool isOrphan(int expert) const { return !table_.isLive(table_.home[expert]); }

  // Moves the rows of lost owners to their replicas.
  template <class Team>
  EPCCL_HD void adoptOrphans(Team team) const {
    level(team, kAllNodes, 0, [&](int expert) { return isOrphan(expert); });
  }

  // One step's plan for one node. Teams may work on different nodes at once.
  template <class Team>
  EPCCL_HD void balance(Team team, int node) const {
    const int32_t mean = meanOf(team, node);
    if (!addReplicas(team, node, mean, mostMoves()))
      level(team, node, mean, [&](int expert) { return !isOrphan(expert); });
  }

  // Each attempt gives up more of the kept replicas than the last. It takes the first that is good enough,
  // or else the first that no later one clearly beats.
  template <class Team>
  EPCCL_HD void rebalance(Team team) const {
    team.once([&] { return unpackLoads(); });
    int best = 0;
    int64_t bestLoad = INT64_MAX;
    for (int round = 0; round <= kAttempts; ++round) {
      const int32_t mean = attempt(team, round < kAttempts ? round : best);
      const int64_t load = busiest(team, kAllNodes).key;
      if (load - mean <= mean / kKeptSlack) return;
      if (load + mean / kKeptSlack >= bestLoad) continue;
      best = round;
      bestLoad = load;
    }
  }

  // One step's table holds no replica that was made in vain.
  template <class Team>
  EPCCL_HD void write(Team team, bool keepsIdle) const {
    team.forEach(shape_.entries(), [&](int entry) {
      const int place = shape_.placeOfEntry(entry);
      shape_.table[entry] = keepsIdle || !isFree(place) ? table_.expertAt[place] : kNone;
    });
    if (shape_.quotas != nullptr)
      team.forEach(shape_.places(), [&](int place) { shape_.quotas[place] = table_.quota[place]; });
  }

 private:
  // A replica costs its weights' traffic, so none is made for a rank within 1/64 of the mean. A table stays
  // until it is twice as far off, or noise in the load would change it each time.
  static constexpr int kSlack = 64;
  static constexpr int kKeptSlack = kSlack / 2;
  static constexpr int kAttempts = 6;
  static constexpr int kMostSweeps = 32;

  EPCCL_HD bool isIn(int node, int rank) const {
    return node == kAllNodes ? table_.node[rank] != kNone : table_.node[rank] == node;
  }

  // An orphan's replica cannot be made again, and so is never given up.
  EPCCL_HD bool isFree(int spare) const {
    return table_.expertAt[spare] == kNone || (table_.quota[spare] == 0 && !isOrphan(table_.expertAt[spare]));
  }

  template <class Team>
  EPCCL_HD int32_t meanOf(Team team, int node) const {
    const uint32_t ranks = team.sum(shape_.ranks, [&](int rank) { return isIn(node, rank) ? 1 : 0; });
    const uint32_t load =
        team.sum(shape_.ranks, [&](int rank) { return isIn(node, rank) ? rankLoad_[rank] : 0; });
    return static_cast<int32_t>(ceilDiv(load, max(ranks, 1U)));
  }

  template <class Team>
  EPCCL_HD Best busiest(Team team, int node) const {
    return team.best(shape_.ranks, [&](int rank) { return isIn(node, rank) ? rankLoad_[rank] : -1; });
  }

  EPCCL_HD int mostMoves() const { return 2 * (shape_.entries() + shape_.ranks); }

  // Again and again, the busiest rank hands rows of its busiest expert to the idlest rank that can take them.
  // No rank is filled beyond the mean. False if one stays well above it.
  template <class Team>
  EPCCL_HD bool addReplicas(Team team, int node, int32_t mean, int moves) const {
    team.forEach(shape_.ranks, [&](int rank) {
      if (!isIn(node, rank)) return;
      int16_t count = 0;
      EPCCL_ROLLED
      for (int spare = shape_.firstSpare(rank); spare < shape_.firstPlace(rank + 1); ++spare)
        count += isFree(spare) ? 1 : 0;
      free_[rank] = count;
    });
    for (;; --moves) {
      const Best giver = busiest(team, node);
      if (giver.key - mean <= mean / kSlack) return true;
      const int first = shape_.firstPlace(giver.index);
      const Best piece = team.best(shape_.placesARank(), [&](int local) {
        const int32_t rows = table_.quota[first + local];
        return rows > 0 && (local < shape_.localExperts || !isOrphan(table_.expertAt[first + local])) ? rows
                                                                                                      : -1;
      });
      const Best taker = team.best(shape_.ranks, [&](int rank) {
        if (!isIn(node, rank)) return -1;
        const int32_t room = mean - rankLoad_[rank];
        return free_[rank] != 0 && room > 0 ? room : -1;
      });
      const auto move = [&] { return handOver(giver, {first + piece.index, piece.key}, taker.index, mean); };
      if (moves == 0 || piece.index == kNone || team.once(move) == 0) return false;
    }
  }

  // Says how many rows have moved. A rank that has the expert already, and room, goes before `taker`.
  EPCCL_HD int32_t handOver(Best giver, Best piece, int taker, int32_t mean) const {
    const int expert = table_.expertAt[piece.index];
    int to = table_.home[expert];
    while (to != kNone && (to == piece.index || rankLoad_[shape_.rankAt(to)] >= mean)) to = table_.next[to];
    int32_t rows = giver.key - mean;
    if (to != kNone) {
      taker = shape_.rankAt(to);
    } else if (taker == kNone) {
      return 0;
    } else {
      // A rank's last spare place must fill it, so the giver may go below the mean, and be filled in turn.
      if (free_[taker] == 1 && free_[giver.index] != 0) rows = INT32_MAX;
      to = takeSpare(taker, expert);
    }
    const int32_t load = rankLoad_[taker];
    const int32_t quota = table_.quota[to];
    rows = min(min(rows, piece.key), mean - load);
    if (quota == 0 && to >= shape_.firstSpare(taker)) --free_[taker];
    if (rows == piece.key && piece.index >= shape_.firstSpare(giver.index)) ++free_[giver.index];
    table_.quota[piece.index] = piece.key - rows;
    table_.quota[to] = quota + rows;
    rankLoad_[giver.index] = giver.key - rows;
    rankLoad_[taker] = load + rows;
    return rows;
  }

  // The first that is empty, or else a free one.
  EPCCL_HD int takeSpare(int rank, int expert) const {
    int spare = shape_.firstSpare(rank);
    EPCCL_ROLLED
    while (spare < shape_.firstPlace(rank + 1) && table_.expertAt[spare] != kNone) ++spare;
    if (spare == shape_.firstPlace(rank + 1)) {
      for (--spare; !isFree(spare);) --spare;
      table_.next[placeBefore(table_.expertAt[spare], spare)] = table_.next[spare];
    }
    const int before = placeBefore(expert, spare);
    table_.expertAt[spare] = static_cast<int16_t>(expert);
    table_.next[spare] = table_.next[before];
    table_.next[before] = static_cast<int16_t>(spare);
    return spare;
  }

  EPCCL_HD int placeBefore(int expert, int spare) const {
    int place = table_.home[expert];
    while (table_.next[place] != kNone && table_.next[place] < spare) place = table_.next[place];
    return place;
  }

  // Evens out the load with the replicas that there are, for the experts that are `wanted`.
  template <class Team, class Wanted>
  EPCCL_HD void level(Team team, int node, int32_t mean, Wanted wanted) const {
    team.once([&] {
      int32_t change = INT32_MAX;
      for (int sweep = 0; sweep < kMostSweeps && change > 1 + mean / (8 * kSlack); ++sweep) {
        change = 0;
        for (int rank = 0; rank < shape_.ranks; ++rank) {
          EPCCL_ROLLED
          for (int spare = shape_.firstSpare(rank); isIn(node, rank) && spare < shape_.firstPlace(rank + 1);
               ++spare) {
            const int expert = table_.expertAt[spare];
            if (expert != kNone && table_.next[table_.home[expert]] == spare && wanted(expert))
              change = max(change, pour(expert));
          }
        }
      }
      return change;
    });
  }

  template <class Visit>
  EPCCL_HD void forPlacesOf(int expert, Visit visit) const {
    for (int place = table_.home[expert]; place != kNone; place = table_.next[place]) {
      const int rank = shape_.rankAt(place);
      visit(table_.quota[place], rankLoad_[rank], table_.node[rank] != kNone);
    }
  }

  // Fills an expert's live ranks with its rows as water would. Says by how much a quota has changed at most.
  EPCCL_HD int32_t pour(int expert) const {
    forPlacesOf(expert, [](int32_t quota, int32_t& load, bool /*isLive*/) { load -= quota; });
    int32_t surface = INT32_MAX;
    uint32_t left = 0;
    for (bool sinks = true; sinks;) {
      uint32_t volume = loads_[expert];
      uint32_t covered = 0;
      forPlacesOf(expert, [&](int32_t /*quota*/, int32_t load, bool isLive) {
        volume += isLive && load <= surface ? load : 0;
        covered += isLive && load <= surface ? 1 : 0;
      });
      const auto lower = static_cast<int32_t>(volume / max(covered, 1U));
      sinks = lower < surface;
      surface = lower;
      left = volume - lower * covered;
    }
    int32_t change = 0;
    forPlacesOf(expert, [&](int32_t& quota, int32_t& load, bool isLive) {
      const bool isCovered = isLive && load <= surface;
      const int32_t extra = isCovered && left != 0 ? 1 : 0;
      const int32_t rows = isCovered ? surface - load + extra : 0;
      left -= extra;
      change = max(change, max(rows - quota, quota - rows));
      quota = rows;
      load += rows;
    });
    return change;
  }

  // Scales the loads down until their sum is below 2^30.
  EPCCL_HD int32_t unpackLoads() const {
    uint64_t sum = 0;
    for (int expert = 0; expert < shape_.experts; ++expert) sum += unpackLoad(loads_[expert]);
    int32_t shift = 0;
    while (sum >> shift >> 30 != 0) ++shift;
    for (int expert = 0; expert < shape_.experts; ++expert)
      loads_[expert] = static_cast<uint32_t>(unpackLoad(loads_[expert]) >> shift);
    return shift;
  }

  // Attempt 0 changes only quotas, and 1 also uses the places that are idle. The others first free those
  // whose quota is at most 1/64, 1/16 or 1/4 of the mean, or all. Gives the mean.
  template <class Team>
  EPCCL_HD int32_t attempt(Team team, int number) const {
    start(team, true);
    adoptOrphans(team);
    const int32_t mean = meanOf(team, kAllNodes);
    const auto any = [](int /*expert*/) { return true; };
    level(team, kAllNodes, mean, any);
    if (number == 0) return mean;
    const int32_t most = number == kAttempts - 1 ? INT32_MAX : mean >> 2 * (kAttempts - 1 - number);
    if (number > 1) team.once([&] { return freeReplicas(most); });
    // One new replica often lets the old ones even out the rest, so it begins with few moves at a time.
    for (int moves = 1, made = 0; made < mostMoves(); made += moves, moves = 1 + made / 3) {
      if (addReplicas(team, kAllNodes, mean, moves)) break;
      level(team, kAllNodes, mean, any);
    }
    return mean;
  }

  // Gives the rows of the replicas that have at most so many back to their owners. Says how many those are.
  EPCCL_HD int32_t freeReplicas(int32_t mostRows) const {
    int32_t freed = 0;
    for (int entry = 0; entry < shape_.entries(); ++entry) {
      const int spare = shape_.placeOfEntry(entry);
      const int expert = table_.expertAt[spare];
      const int32_t rows = table_.quota[spare];
      if (expert == kNone || rows > mostRows || isOrphan(expert)) continue;
      table_.quota[spare] = 0;
      table_.quota[table_.home[expert]] += rows;
      rankLoad_[shape_.rankAt(spare)] -= rows;
      rankLoad_[shape_.rankAt(table_.home[expert])] += rows;
      ++freed;
    }
    return freed;
  }

  const PlaceTable& table_;
  const Replicas& shape_;
  uint32_t* const loads_;
  int32_t* const rankLoad_;  // [R]
  int16_t* const free_;      // [R] spare places, within addReplicas()
  int16_t* const kept_;      // [R, S]
};

}  // namespace epccl
