#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "perf/workload.h"

namespace epccl::perf {

// An operation's figures over all ranks. Times are those of the slowest, in microseconds a call.
struct Measurement {
  double time = 0;
  std::optional<double> hostTime;  // spent enqueueing it; not known for a graph
  double floor = 0;
  double algorithmBandwidth = 0;  // GB/s
  double busBandwidth = 0;
  std::optional<int64_t> wrong;  // not known with -c 0
  uint64_t peerRows = 0;
  uint64_t netRows = 0;
  uint64_t neededNetRows = 0;
  uint64_t wireBytes = 0;
  uint64_t wireMessages = 0;
  int64_t netBytes = 0;               // of the rows that cross the network
  int64_t mostNetBytes = 0;           // that one rank sends
  std::optional<double> imbalance;    // the busiest rank's rows over the mean, if it dispatches any
  std::optional<std::string> kernel;  // this rank's, of an operation that is one call
};

// Collective: GB/s, read plus written, at which this rank's memory system copies.
double measureCopyRate(Rank& rank);

// Collective: checks the operation, then times it.
Measurement measure(Rank& rank, const Options& options, const Operation& operation, double copyRate);

}  // namespace epccl::perf
