#pragma once

#include "perf/rows.h"
#include "perf/workload.h"
#include "reference/balancing.h"

namespace epccl::perf {

// What --replicas adds to a step: the plan, and the experts' tensors that go out to the replicas and back.
class ReplicaWork {
 public:
  // Collective. It plans once, and later calls must give the same.
  ReplicaWork(Rank& rank, const Options& options, const std::vector<reference::Batch>& batches);

  [[nodiscard]] const reference::Replicas& replicas() const { return expected_; }

  // It writes `places`, which must then hold `expected`.
  [[nodiscard]] Operation balance(int sms, const Buffer& places, const std::vector<int64_t>& expected) const;
  [[nodiscard]] Operation copyWeights(int sms) const;
  [[nodiscard]] Operation addGradients(int sms) const;

 private:
  [[nodiscard]] epcclReplicas_t describe(int sms) const;
  [[nodiscard]] Work balanceCall(int sms, const Buffer& places) const;
  [[nodiscard]] Rows rowsAt(int place) const;
  [[nodiscard]] RowMaker contentOf(int place) const;
  [[nodiscard]] epcclExpertTensor_t tensor() const;
  [[nodiscard]] int64_t exchangedBytes() const;
  void fill() const;

  Rank& rank_;
  Device& device_;
  const Options& options_;
  reference::Replicas expected_;
  int64_t expertBytes_;
  Buffer ids_;
  Buffer table_;
  Buffer quotas_;
  Buffer owned_;  // only experts that have replicas are ever touched
  Buffer spare_;
  std::vector<int> sources_;  // this rank's experts that have replicas
  std::vector<int> held_;     // its entries of the table that are in use
};

}  // namespace epccl::perf
