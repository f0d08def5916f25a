// Where every slot of every rank's tokens goes, worked out in one place with all ranks' ids in view.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "epccl.h"

namespace epccl::reference {

struct Shape {
  int ranks = 1;
  int experts = 1;
  int topk = 1;
  epcclLayout_t layout = epcclRankMajor;
  int localExperts = 0;  // 0: experts / ranks, rounded up
  int alignment = 1;
  std::vector<int32_t> placement;  // empty: in order
};

// How ranks reach each other.
struct Nodes {
  std::vector<int> nodeOfRank;  // empty: one node
  bool direct = false;

  bool apart(int rank, int other) const {
    return !nodeOfRank.empty() && nodeOfRank[rank] != nodeOfRank[other];
  }
  // The ranks that share one row to and from `source` with `rank`, in order, itself included.
  std::vector<int> sharers(int source, int rank) const;
};

// One rank's router output.
struct Batch {
  int64_t tokens = 0;
  std::vector<int64_t> ids;    // [tokens, K]; an id out of range is unrouted
  std::vector<float> weights;  // [tokens, K]
};

// Where one slot goes.
struct Target {
  int rank = -1;  // -1: unrouted
  int localExpert = -1;
  int64_t row = -1;  // of that rank's output (masked: expert * capacity + index); -1: unrouted or dropped
};

// Where one output row comes from.
struct Row {
  int64_t index;
  int source;  // -1: an alignment gap
  int32_t token;
  int slot;  // rank-major: the first of its slots on this rank
};

// What one rank receives, in the terms of epcclDispatchOut_t.
struct Arrivals {
  int64_t capacity = 0;
  int64_t demand = 0;
  int64_t bufferRows = 0;  // the capacity; L times that when masked
  std::vector<Row> rows;   // those that are written, by rising index
  std::vector<int32_t> expertCounts;
  std::vector<int32_t> expertOffsets;
  std::vector<int32_t> rankOffsets;
  std::vector<int32_t> expertLoad;  // slots for each expert, whether or not they fit
  int64_t peerPairs = 0;            // (token, rank) pairs from other ranks
};

class Routing {
 public:
  // A batch and a capacity for each rank. Without capacities, each output is exactly as large as its demand.
  Routing(Shape shape, std::vector<Batch> batches, std::span<const int64_t> capacities = {});

  const Shape& shape() const { return shape_; }  // with localExperts filled in
  const Batch& batch(int rank) const { return batches_[rank]; }
  const Arrivals& arrivals(int rank) const { return arrivals_[rank]; }
  std::span<const Target> targets(int source, int64_t token) const;  // [K]
  std::span<const float> weights(int source, int64_t token) const;   // [K]

  // What a weighted call multiplies a row of `rank` by: its slot's weight, or in rank-major layout the sum
  // of its local slots' weights.
  float rowWeight(int rank, const Row& row) const {
    return rowWeight(rank, row, weights(row.source, row.token));
  }
  float rowWeight(int rank, const Row& row, std::span<const float> slotWeights) const;

  // Rows that a dispatch sends over the network, and a combine back: the distinct (token, other node) pairs,
  // or with direct routing the (token, rank of another node) pairs.
  int64_t netRows(const Nodes& nodes) const;

 private:
  void findTargets();
  void count();
  void layOut(Arrivals& arrivals) const;
  void placeRows();

  Shape shape_;
  std::vector<Batch> batches_;
  std::vector<std::vector<Target>> targets_;
  std::vector<Arrivals> arrivals_;
};

}  // namespace epccl::reference
