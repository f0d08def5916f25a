#pragma once

#include "perf/rank.h"
#include "perf/rows.h"
#include "reference/quantizing.h"
#include "reference/routing.h"

namespace epccl::perf {

// One rank's buffers for an MoE step, filled with random inputs, and the judge of its outputs. Each output is
// exactly as large as the routing needs.
class MoeData {
 public:
  static constexpr float kGlobalScale = 300;  // brings NVFP4's scales of these inputs well into e4m3's range
  static constexpr int kCounterRows = 64;
  static constexpr int32_t kCounterTarget = 7;

  MoeData(Rank& rank, const Options& options, reference::Routing routing);  // collective

  [[nodiscard]] const reference::Routing& routing() const { return routing_; }
  [[nodiscard]] const reference::Arrivals& arrivals() const { return routing_.arrivals(rank_.index()); }
  [[nodiscard]] bool rankMajor() const { return routing_.shape().layout == epcclRankMajor; }
  [[nodiscard]] bool quantized() const { return options_.quantize != epcclQuantizeNone; }
  [[nodiscard]] bool weighted() const { return !options_.backward && (options_.weighted || !rankMajor()); }

  // What a row takes on a link, with its scales.
  [[nodiscard]] int64_t dispatchedRowBytes() const { return bytesIn(options_.quantize); }
  [[nodiscard]] int64_t combinedRowBytes() const {
    return bytesIn(options_.fp8Combine ? epcclQuantizeFp8Per128 : epcclQuantizeNone);
  }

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
  Buffer globalScale;
  // and writes these. Scales exist only when it quantises, and ids and weights only in rank-major layout.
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
  Buffer counters;
  // The weights' gradients in the backward passes: what dispatch writes, what combine reads, and what it
  // writes.
  Rows products;
  Rows slotGrads;
  Rows tokenGrads;

 private:
  using Expectation = std::function<void(const reference::Row&, void* row)>;

  [[nodiscard]] Rows allocate(bool registered, ncclDataType_t type, int64_t rows, int64_t columns) const;
  [[nodiscard]] int64_t bytesIn(epcclQuantize_t quantize) const;
  [[nodiscard]] reference::Quantizing quantizing() const {
    return {options_.quantize, epcclScaleFloat32, kGlobalScale};
  }
  // Swizzled scales and counters start afresh in each of these: an expert when masked, else the whole output.
  [[nodiscard]] int matrices() const {
    return routing_.shape().layout == epcclMasked ? routing_.shape().localExperts : 1;
  }
  [[nodiscard]] int64_t wrongInQuantizedRows() const;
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
