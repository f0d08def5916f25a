#pragma once

#include <span>

#include "net/interface/rma_endpoint.h"
#include "perf/workload.h"

namespace epccl::perf {

// The library's transport with nothing on top: connections between the same ranks on the same NICs, which
// move bytes between host buffers. Nothing is staged, counted, credited or unpacked.
class BareTransport {
 public:
  BareTransport(Rank& rank, const Options& options);  // collective

  // Collective: the slowest rank's microseconds for moving these bytes.
  double time(const Traffic& traffic);

 private:
  void exchange(std::span<const int64_t> bytesToPeer, std::span<const int> sources);

  Rank& rank_;
  const Options& options_;
  std::vector<std::byte> memory_;
  std::unique_ptr<net::RmaEndpoint> endpoint_;
  // For each peer: exchanges whose bytes have all come, and that have yet to end here.
  std::vector<int64_t> heard_;
};

}  // namespace epccl::perf
