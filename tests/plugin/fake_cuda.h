#pragma once

#include <cstdint>

namespace epccl {

// Set in an address of the host's, it makes one of the stand-in's GPU.
constexpr uint64_t kFakeGpuBit = uint64_t{1} << 62;

}  // namespace epccl
