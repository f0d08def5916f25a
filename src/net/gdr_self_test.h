#pragma once

#include <functional>

#include "net/interface/device.h"

namespace epccl::net {

constexpr size_t kSelfTestBytes = 16384;

// The self-test of GPUDirect RDMA. It throws unless the device really writes and reads `memory`, whose first
// kSelfTestBytes it overwrites. A GPU's memory may register and yet be out of reach, when PCIe ACS or an
// IOMMU is in the way. `read` copies from it.
void gdrSelfTest(Device& device, const Memory& memory,
                 const std::function<void(void* to, const void* from, size_t bytes)>& read);

}  // namespace epccl::net
