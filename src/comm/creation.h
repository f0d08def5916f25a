// The parts of creation that lie outside any one rank's Communicator.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include "comm/communicator.h"

namespace epccl::comm {

// All ranks in this process, each created on a thread of its own. `cudaDevices` and `ncclComms` have an entry
// for each rank, or are null.
std::vector<std::shared_ptr<Communicator>> createAllRanks(int ranks, const int* cudaDevices,
                                                          const ncclComm_t* ncclComms,
                                                          const Options& options);

// For a rank that fails before it can construct its Communicator: tells the others, without waiting for them.
// Any of the arguments may be what was wrong.
void withdraw(const epcclUniqueId& id, int rank, int ranks, std::string_view reason) noexcept;

}  // namespace epccl::comm
