// ConnectX-8's second way to a GPU, which does not pass through the CPU's PCIe port. Only the vendor's
// library, libmlx5, knows of it.
#pragma once

#include "net/interface/device.h"
#include "net/verbs/library.h"

namespace epccl::net::verbs {

// Of the PCIe function that takes that way, in sysfs. Empty if there is none, or EPCCL_IB_DATA_DIRECT is off.
std::string dataDirectPathOf(ibv_pd* domain);

// Only where there is such a path. `memory` has a DMA-BUF that is mapped over PCIe. Null, with errno, on
// failure.
Owned<ibv_mr> pinDataDirect(ibv_pd* domain, const Memory& memory, unsigned access);

}  // namespace epccl::net::verbs
