#pragma once

#include <span>

#include "net/rails.h"
#include "perf/workload.h"

namespace epccl::perf {

// The library's transport with nothing on top: connections between the same ranks on the same NICs, which
// move bytes between host buffers. Nothing is staged, credited or unpacked.
class BareTransport {
 public:
  BareTransport(Rank& rank, const Options& options);  // collective

  // Collective: the slowest rank's microseconds for moving these bytes.
  double time(const Traffic& traffic);

 private:
  void exchange(const Traffic& traffic);

  Rank& rank_;
  const Options& options_;
  std::vector<std::byte> memory_;
  std::unique_ptr<net::Rails> rails_;
  // For each peer: bytes that have come, and that no finished exchange accounts for.
  std::vector<int64_t> heard_;
};

}  // namespace epccl::perf
