#pragma once

#include "perf/rank.h"
#include "perf/rows.h"
#include "reference/routing.h"

namespace epccl::perf {

// One rank's buffers for an MoE step, filled with random inputs, and the judge of its outputs. Each output is
// exactly as large as the routing needs.
class MoeData {
 public:
  MoeData(Rank& rank, const Options& options, reference::Routing routing);  // collective

  [[nodiscard]] const reference::Routing& routing() const { return routing_; }
  [[nodiscard]] const reference::Arrivals& arrivals() const { return routing_.arrivals(rank_.index()); }
  [[nodiscard]] bool rankMajor() const { return routing_.shape().layout == epcclRankMajor; }
  [[nodiscard]] bool quantized() const { return options_.quantize != epcclQuantizeNone; }
  [[nodiscard]] bool weighted() const { return !options_.backward && (options_.weighted || !rankMajor()); }

  [[nodiscard]] int64_t countedRows() const;  // for all of its experts, by the latest dispatch

  void poisonDispatchOutputs() const;
  void poisonResults() const;
  // Each counts wrong elements. Rows that a call should not write must still hold the poison.
  [[nodiscard]] int64_t wrongInReceivedRows() const;
  [[nodiscard]] int64_t wrongInRoutingOutputs() const;
  [[nodiscard]] int64_t wrongInResults(const reference::Nodes& nodes) const;

  // Dispatch reads these,
  Rows tokens;
  Buffer ids;
  Buffer weights;
  // and writes these. Scales exist only with FP8, and ids and weights only in rank-major layout.
  Rows received;
  Rows receivedScales;
  Rows receivedIds;
  Rows receivedWeights;
  Rows expertCounts;
  Rows expertOffsets;
  // Combine reads the first and writes the second.
  Rows expertRows;
  Rows results;
  Rows bias;
  // The weights' gradients in the backward passes: what dispatch writes, what combine reads, and what it
  // writes.
  Rows products;
  Rows slotGrads;
  Rows tokenGrads;

 private:
  using Expectation = std::function<void(const reference::Row&, void* row)>;

  [[nodiscard]] Rows allocate(bool registered, ncclDataType_t type, int64_t rows, int64_t columns) const;
  void makeBias(int64_t token, void* row) const;
  [[nodiscard]] int64_t wrongInBackwardRows() const;
  [[nodiscard]] int64_t wrongInTokenGrads() const;
  void makeToken(int source, int64_t token, void* row) const;
  void makeExpertRow(int rank, int64_t index, void* row) const;
  [[nodiscard]] int64_t wrongInArrivals(const Rows& rows, const Expectation& expect) const;

  Rank& rank_;
  Device& device_;
  const Options& options_;
  reference::Routing routing_;
};

}  // namespace epccl::perf
