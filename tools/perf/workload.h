#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "perf/nccl_exchange.h"
#include "perf/rank.h"

namespace epccl::perf {

// The bytes of rows that one call moves between this rank and each rank of another node.
struct Traffic {
  std::string_view name;
  std::vector<int64_t> to;
  std::vector<int64_t> from;
};

// One thing to time and check: a row of the report.
struct Operation {
  std::string_view name;
  Work enqueue;
  Work poisonOutputs;
  std::function<int64_t()> countWrong;  // elements
  int64_t leastBytes = 0;               // this rank's input rows read once, and its output rows written once
  int64_t exchangedBytes = 0;           // the larger of what it sends and receives, its own share included
  std::vector<Traffic> traffic;         // of each of its calls
  int64_t netRows = 0;                  // that must cross the network, over all ranks
  std::function<int64_t()> expertRows;  // that this rank's experts got, if it dispatches
};

// One rank's buffers for one size, and the operations on them.
class Workload {
 public:
  Workload() = default;
  Workload(const Workload&) = delete;
  Workload& operator=(const Workload&) = delete;
  virtual ~Workload() = default;

  [[nodiscard]] virtual int64_t inputBytes() const = 0;
  // Collective. The operations run in this order, and the last is the whole job.
  virtual std::vector<Operation> operations(int sms) = 0;
  // The whole job, done with NCCL.
  virtual Operation baseline(NcclExchange& nccl) = 0;
};

// Both are collective.
std::unique_ptr<Workload> makeMoeWorkload(Rank& rank, const Options& options, int64_t tokens,
                                          epcclLayout_t layout);
std::unique_ptr<Workload> makeAllToAllWorkload(Rank& rank, const Options& options, int64_t bytes);

}  // namespace epccl::perf
