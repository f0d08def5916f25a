// Splits one rank's rows among their experts' places, for epcclReroute, which does not hear from its peers.
//
// It takes all ranks to send alike. So a node wants its ranks' part of an expert, and takes that from its own
// places as far as their quotas go. The rest it takes from the quotas that other nodes leave over.
#pragma once

#include "protocol/balancing/place_table.h"

namespace epccl {

class Shares {
 public:
  static constexpr int kNone = PlaceTable::kNone;

  EPCCL_HD static uint32_t bytesFor(const Replicas& shape) {
    return roundUp(4 * (shape.ranks + 1 + shape.places()), 16);
  }

  EPCCL_HD Shares(const PlaceTable& table, int rank, TeamMemory memory)
      : table_(table),
        shape_(table.shape),
        rank_(rank),
        nodeRanks_(memory.take<int32_t>(shape_.ranks + 1)),
        leftOver_(memory.take<int32_t>(shape_.places())) {}

  // Sets the table's quotas to this rank's rows for each place. `rows` is [E].
  template <class Team>
  EPCCL_HD void split(Team team, const uint32_t* rows, FoundFault& fault) const {
    table_.link(team);
    team.forEach(max(shape_.places(), shape_.ranks + 1), [&](int index) {
      if (index < shape_.places()) table_.quota[index] = givenQuota(index, fault);
      if (index <= shape_.ranks) nodeRanks_[index] = liveRanksBeside(index);
    });
    const bool spansNodes = nodeRanks_[rank_] != nodeRanks_[shape_.ranks];
    if (spansNodes) {
      team.forEach(shape_.experts, [&](int expert) { normalize(expert); });
      team.forEach(shape_.places(), [&](int place) { leftOver_[place] = findLeftOver(place); });
    }
    team.forEach(shape_.experts, [&](int expert) {
      if (!table_.hasReplicas(expert) || rows[expert] == 0) return;
      spansNodes ? preferOwnNode(expert) : normalize(expert);
      deal(expert, rows[expert]);
    });
  }

 private:
  static constexpr int kBits = 28;  // of an expert's quotas together, once normalized

  EPCCL_HD int nodeAt(int place) const { return table_.node[shape_.rankAt(place)]; }

  EPCCL_HD int32_t givenQuota(int place, FoundFault& fault) const {
    const int32_t quota =
        shape_.quotas != nullptr && table_.expertAt[place] != kNone ? shape_.quotas[place] : 0;
    if (quota < 0) fault.note(FaultKind::kBadQuota, quota, place);
    return table_.isLive(place) ? max(quota, 0) : 0;
  }

  // In that rank's node; for rank R, in all.
  EPCCL_HD int32_t liveRanksBeside(int rank) const {
    int32_t count = 0;
    for (int other = 0; other < shape_.ranks; ++other)
      count +=
          table_.node[other] != kNone && (rank == shape_.ranks || table_.node[other] == table_.node[rank]);
    return count;
  }

  template <class ValueOf>
  EPCCL_HD int64_t sumOver(int expert, ValueOf valueOf) const {
    int64_t sum = 0;
    for (int place = table_.home[expert]; place != kNone; place = table_.next[place]) sum += valueOf(place);
    return sum;
  }
  EPCCL_HD int64_t quotaOf(int expert) const {
    return sumOver(expert, [&](int place) { return table_.quota[place]; });
  }
  EPCCL_HD int64_t quotaIn(int node, int expert) const {
    return sumOver(expert, [&](int place) { return nodeAt(place) == node ? table_.quota[place] : 0; });
  }
  EPCCL_HD int64_t wantedBeside(int rank, int expert) const {
    return quotaOf(expert) * nodeRanks_[rank] / nodeRanks_[shape_.ranks];
  }

  // An expert without any quota is split evenly among its live places.
  EPCCL_HD void normalize(int expert) const {
    if (!table_.hasReplicas(expert)) return;
    int64_t sum = quotaOf(expert);
    if (sum == 0)
      sum = sumOver(expert, [&](int place) { return table_.quota[place] = table_.isLive(place); });
    int bits = 0;
    for (int step = 32; step > 0; step /= 2) bits += sum >> (bits + step) != 0 ? step : 0;
    for (int place = table_.home[expert]; place != kNone; place = table_.next[place]) {
      int32_t& quota = table_.quota[place];
      quota = bits < kBits ? quota << (kBits - 1 - bits) : quota >> (bits + 1 - kBits);
    }
  }

  EPCCL_HD int32_t findLeftOver(int place) const {
    const int expert = table_.expertAt[place];
    if (expert == kNone || !table_.hasReplicas(expert) || table_.quota[place] == 0) return 0;
    const int64_t offered = quotaIn(nodeAt(place), expert);
    const int64_t wanted = wantedBeside(shape_.rankAt(place), expert);
    return static_cast<int32_t>(table_.quota[place] * max<int64_t>(offered - wanted, 0) / offered);
  }

  EPCCL_HD void preferOwnNode(int expert) const {
    const int node = table_.node[rank_];
    const int64_t wanted = wantedBeside(rank_, expert);
    const int64_t offered = quotaIn(node, expert);
    const int64_t elsewhere = sumOver(expert, [&](int place) { return leftOver_[place]; });
    for (int place = table_.home[expert]; place != kNone; place = table_.next[place]) {
      if (nodeAt(place) == node) continue;
      const int64_t lacking = max<int64_t>(wanted - offered, 0);
      table_.quota[place] = static_cast<int32_t>(leftOver_[place] * lacking / max<int64_t>(elsewhere, 1));
    }
  }

  // Ranks round differently, so that their single rows spread too. With no live place the rows go home.
  EPCCL_HD void deal(int expert, int64_t rows) const {
    const int64_t whole = quotaOf(expert);
    if (whole == 0) {
      table_.quota[table_.home[expert]] = static_cast<int32_t>(rows);
      return;
    }
    constexpr uint32_t kGoldenRatio = 0x9e3779b9U;
    int64_t reached = whole * (static_cast<uint32_t>(rank_ + expert) * kGoldenRatio) >> 32;
    int64_t dealt = 0;
    for (int place = table_.home[expert]; place != kNone; place = table_.next[place]) {
      reached += table_.quota[place] * rows;
      const int64_t end = reached / whole;
      table_.quota[place] = static_cast<int32_t>(end - dealt);
      dealt = end;
    }
  }

  const PlaceTable& table_;
  const Replicas& shape_;
  int rank_;
  int32_t* const nodeRanks_;  // [R + 1] liveRanksBeside()
  int32_t* const leftOver_;   // [places] of each quota, once its own node has been served
};

}  // namespace epccl
