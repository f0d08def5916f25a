#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace epccl::topology {

// A container's limit on CPU time. Threads that spin beyond it are stopped for tens of milliseconds at a
// time.
struct CpuQuota {
  double cores;
  uint64_t group;  // Processes of one machine with the same number share it.
};

// The tightest over this process's control group and those above it, in either version of cgroups. The files
// are looked for under `root`.
std::optional<CpuQuota> cpuQuota(const std::string& root = "");

}  // namespace epccl::topology
