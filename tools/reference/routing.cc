#include "reference/routing.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

namespace epccl::reference {
namespace {

std::vector<int32_t> placeInOrder(const Shape& shape) {
  std::vector<int32_t> placement;
  for (int rank = 0; rank < shape.ranks; ++rank) {
    const int held = shape.experts / shape.ranks + (rank < shape.experts % shape.ranks ? 1 : 0);
    for (int local = 0; local < held; ++local) placement.push_back(rank * shape.localExperts + local);
  }
  return placement;
}

int firstSlotOn(std::span<const Target> targets, int rank) {
  return static_cast<int>(std::ranges::find(targets, rank, &Target::rank) - targets.begin());
}

int64_t padded(int64_t rows, const Shape& shape) {
  return (rows + shape.alignment - 1) / shape.alignment * shape.alignment;
}

int64_t demandOf(const Arrivals& arrivals, const Shape& shape) {
  if (shape.layout == epcclRankMajor) return arrivals.rankOffsets.back();
  if (shape.layout == epcclMasked) return std::ranges::max(arrivals.expertLoad);
  int64_t rows = 0;
  for (const int32_t load : arrivals.expertLoad) rows += padded(load, shape);
  return rows;
}

}  // namespace

std::vector<int> Nodes::sharers(int source, int rank) const {
  constexpr size_t kLargestRelayedNode = 96;
  if (direct || !apart(source, rank)) return {rank};
  std::vector<int> ranks;
  for (int other = 0; other < std::ssize(nodeOfRank); ++other) {
    if (!apart(rank, other)) ranks.push_back(other);
  }
  return ranks.size() <= kLargestRelayedNode ? ranks : std::vector{rank};
}

Routing::Routing(Shape shape, std::vector<Batch> batches, std::span<const int64_t> capacities)
    : shape_(std::move(shape)), batches_(std::move(batches)), arrivals_(shape_.ranks) {
  if (shape_.localExperts == 0) shape_.localExperts = (shape_.experts + shape_.ranks - 1) / shape_.ranks;
  shape_.alignment = std::max(shape_.alignment, 1);
  findTargets();
  count();
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    Arrivals& arrivals = arrivals_[rank];
    arrivals.demand = demandOf(arrivals, shape_);
    arrivals.capacity = capacities.empty() ? arrivals.demand : capacities[rank];
    layOut(arrivals);
  }
  placeRows();
}

std::span<const Target> Routing::targets(int source, int64_t token) const {
  return std::span(targets_[source]).subspan(token * shape_.topk, shape_.topk);
}

std::span<const float> Routing::weights(int source, int64_t token) const {
  return std::span(batches_[source].weights).subspan(token * shape_.topk, shape_.topk);
}

int64_t Routing::netRows(const Nodes& nodes) const {
  int64_t rows = 0;
  for (int source = 0; source < shape_.ranks; ++source) {
    for (int64_t token = 0; token < batches_[source].tokens; ++token) {
      std::set<int> reached;
      for (const Target& target : targets(source, token)) {
        if (target.rank < 0 || !nodes.apart(source, target.rank)) continue;
        reached.insert(nodes.sharers(source, target.rank).front());
      }
      rows += std::ssize(reached);
    }
  }
  return rows;
}

float Routing::rowWeight(int rank, const Row& row, std::span<const float> slotWeights) const {
  if (shape_.layout != epcclRankMajor) return slotWeights[row.slot];
  float sum = -0.0F;
  for (int slot = 0; slot < shape_.topk; ++slot) {
    if (targets(row.source, row.token)[slot].rank == rank) sum += slotWeights[slot];
  }
  return sum;
}

void Routing::findTargets() {
  const std::vector<int32_t> placement = shape_.placement.empty() ? placeInOrder(shape_) : shape_.placement;
  for (const Batch& batch : batches_) {
    auto& targets = targets_.emplace_back(batch.tokens * shape_.topk);
    for (size_t slot = 0; slot < targets.size(); ++slot) {
      const int64_t id = batch.ids[slot];
      const int place = id >= 0 && id < shape_.experts ? placement[id] : -1;
      if (place < 0 || place >= shape_.ranks * shape_.localExperts) continue;
      targets[slot] = {.rank = place / shape_.localExperts, .localExpert = place % shape_.localExperts};
    }
  }
}

void Routing::count() {
  for (Arrivals& arrivals : arrivals_) {
    arrivals.expertLoad.resize(shape_.localExperts);
    arrivals.rankOffsets.resize(shape_.ranks + 1);
  }
  for (int source = 0; source < shape_.ranks; ++source) {
    for (int64_t token = 0; token < batches_[source].tokens; ++token) {
      const auto slots = targets(source, token);
      for (int slot = 0; slot < shape_.topk; ++slot) {
        const int rank = slots[slot].rank;
        if (rank < 0) continue;
        ++arrivals_[rank].expertLoad[slots[slot].localExpert];
        if (firstSlotOn(slots, rank) != slot) continue;
        ++arrivals_[rank].rankOffsets[source + 1];
        if (source != rank) ++arrivals_[rank].peerPairs;
      }
    }
  }
  for (Arrivals& arrivals : arrivals_) {
    std::partial_sum(arrivals.rankOffsets.begin(), arrivals.rankOffsets.end(), arrivals.rankOffsets.begin());
  }
}

void Routing::layOut(Arrivals& arrivals) const {
  const int64_t capacity = arrivals.capacity;
  arrivals.bufferRows = shape_.layout == epcclMasked ? shape_.localExperts * capacity : capacity;
  arrivals.expertOffsets = {0};
  for (const int64_t load : arrivals.expertLoad) {
    const int64_t first = arrivals.expertOffsets.back();
    int64_t kept = load;
    int64_t end = first + load;
    if (shape_.layout == epcclMasked) {
      kept = std::min(load, capacity);
      end = first + capacity;
    } else if (shape_.layout == epcclExpertMajor) {
      kept = std::min(load, capacity - first);
      end = std::min(first + padded(load, shape_), capacity);
      for (int64_t gap = first + kept; gap < end; ++gap) arrivals.rows.push_back({gap, -1, -1, -1});
    }
    arrivals.expertCounts.push_back(static_cast<int32_t>(kept));
    arrivals.expertOffsets.push_back(static_cast<int32_t>(end));
  }
}

void Routing::placeRows() {
  std::vector<int64_t> pairsSeen(shape_.ranks);
  std::vector<std::vector<int64_t>> slotsSeen(shape_.ranks, std::vector<int64_t>(shape_.localExperts));
  for (int source = 0; source < shape_.ranks; ++source) {
    for (int32_t token = 0; token < batches_[source].tokens; ++token) {
      const auto slots = std::span(targets_[source]).subspan(int64_t{token} * shape_.topk, shape_.topk);
      for (int slot = 0; slot < shape_.topk; ++slot) {
        Target& target = slots[slot];
        if (target.rank < 0) continue;
        Arrivals& arrivals = arrivals_[target.rank];
        if (shape_.layout != epcclRankMajor) {
          const int64_t index = slotsSeen[target.rank][target.localExpert]++;
          if (index >= arrivals.expertCounts[target.localExpert]) continue;
          target.row = arrivals.expertOffsets[target.localExpert] + index;
        } else if (const int first = firstSlotOn(slots, target.rank); first != slot) {
          target.row = slots[first].row;
          continue;
        } else {
          const int64_t index = pairsSeen[target.rank]++;
          if (index >= arrivals.capacity) continue;
          target.row = index;
        }
        arrivals.rows.push_back({target.row, source, token, slot});
      }
    }
  }
  for (Arrivals& arrivals : arrivals_) std::ranges::sort(arrivals.rows, {}, &Row::index);
}

}  // namespace epccl::reference
