#pragma once

#include <cstddef>
#include <functional>

namespace epccl::perf {

struct Options;

// The processes of one run, as one of them sees them.
struct Processes {
  static constexpr size_t kMostBytes = 256 << 10;  // of one gather, over all processes

  int index = 0;
  int count = 1;
  // Collective: gives `all` the `bytes` of each process in turn.
  std::function<void(const void* mine, void* all, size_t bytes)> allGather;
};

// Calls `body` in each process of the run and returns the exit status. With Options::processes it starts that
// many, so CUDA must not have started yet. Otherwise this process runs, alone or as part of a launcher's job.
int runProcesses(const Options& options, const std::function<int(const Processes&)>& body);

}  // namespace epccl::perf
