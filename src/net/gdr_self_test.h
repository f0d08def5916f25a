#pragma once

#include <functional>

#include "net/interface/transport.h"

namespace epccl::net {

constexpr size_t kProofBytes = 16384;

// Throws unless the device really writes and reads `memory`, whose first kProofBytes it overwrites. A GPU's
// memory may register and yet be out of reach, when PCIe ACS or an IOMMU is in the way. `read` copies from
// it.
void proveAccess(Device& device, const Memory& memory,
                 const std::function<void(void* to, const void* from, size_t bytes)>& read);

}  // namespace epccl::net
