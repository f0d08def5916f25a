// One rank's epcclCombine, with its buffers and the check of all that it writes.
#pragma once

#include <optional>

#include "support/dispatch.h"
#include "support/row_writer.h"

namespace epccl::test {

struct CombineOptions {
  // The same on all ranks.
  unsigned flags = 0;
  ncclDataType_t type = ncclBfloat16;
  int64_t hidden = 64;
  epcclQuantize_t quantize = epcclQuantizeNone;
  bool extremeValues = false;
  // Instead of random rows. In rank-major layout the target is that of the row's first slot.
  std::function<void(const reference::Target&, int source, int64_t token, void* row)> makeRow;

  // Each rank's own choice.
  int sms = 0;
  int64_t tokenRoom = -1;  // if given, the rows of the output
  bool biases[2] = {};
  bool omitOptionalOutputs = false;
  int misalignment = 0;
  void* rowsAt = nullptr;  // the expert rows are copied here, and passed from here
  // With counters. The rows are then written while the call runs, or else only by the test, through writer().
  std::optional<int64_t> counterRows;
  bool testWritesRows = false;
};

class Combine {
 public:
  Combine(Rank& rank, const RoutingPtr& routing, const CombineOptions& options = {}, uint64_t seed = 0);

  // New inputs and poisoned outputs in the same buffers, which the routing must fit.
  void load(RoutingPtr routing, uint64_t seed);
  void run(epcclPlan_t plan) { run(plan, rank_.stream); }
  void run(epcclPlan_t plan, cudaStream_t stream);
  void check();  // once the call has finished

  // These hold after check().
  const std::byte* result(int64_t token) const { return sums_.found(token); }
  int64_t waitedFor(int peer) const { return waits_.foundAt<int64_t>(peer); }

  bool flaggedIncomplete();
  Block& block() { return block_; }
  RowWriter& writer() { return *writer_; }

  epcclCombineIn_t in = EPCCL_COMBINE_IN_INITIALIZER;
  epcclCombineOut_t out = EPCCL_COMBINE_OUT_INITIALIZER;

 private:
  void makeRow(const reference::Target& target, int source, int64_t token, void* row) const;
  float weightGrad(const reference::Target& target, int slot) const;
  void download();
  std::string targetsOf(int64_t token) const;

  Rank& rank_;
  RoutingPtr routing_;
  const CombineOptions options_;
  uint64_t seed_ = 0;
  const int64_t tokens_;
  const bool carriesGrads_;
  const reference::Nodes nodes_;

  Block block_;
  Buffer &rows_, &grads_, &tokenWeights_, &firstBias_, &secondBias_;
  Buffer &sums_, &outGrads_, &waits_, &incomplete_;
  std::optional<RowWriter> writer_;
  std::future<void> writing_;
};

}  // namespace epccl::test
