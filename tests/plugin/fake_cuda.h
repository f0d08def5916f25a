#pragma once

#include <cstdint>
#include <functional>

namespace epccl {

// Set in an address of the host's, it makes one of the stand-in's GPU.
constexpr uint64_t kFakeGpuBit = uint64_t{1} << 62;

// With this variable set, it refuses host memory by cuMemCreate, as in some containers.
constexpr const char* kFakeRefusesHostMappings = "FAKE_CUDA_REFUSES_HOST_MAPPINGS";

// Called after each copy or store that this thread waits for: it sees memory as a running kernel may.
std::function<void()>& fakeKernel();

}  // namespace epccl
