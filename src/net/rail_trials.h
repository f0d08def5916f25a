// Finds out at creation which lanes work, by connecting a few ranks for a moment.
#pragma once

#include "net/rails.h"

namespace epccl::net {

// Collective. `own` are indices into `devices`. Whether rails cross is EPCCL_CROSS_NIC's to say, or else is
// tried out. So are the NICs beyond each rank's nearest, and if one fails, none of them is used.
RailMap agreeOnRails(const Devices& devices, std::span<const size_t> own, int rank,
                     std::span<const int> peers, const Gather& gather);

}  // namespace epccl::net
