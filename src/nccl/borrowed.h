// All that epccl does with the caller's NCCL communicator: local queries, and one all-gather after a yes.
#pragma once

#include <nccl.h>

#include <vector>

#include "bootstrap/ipc_socket.h"
#include "engine/engine.h"
#include "nccl/vote.h"

namespace epccl::nccl {

// Waits for a non-blocking communicator that is still busy, until the deadline.
Ballot fillBallot(ncclComm_t comm, bool reuseAllowed, int engineDevice, const Deadline& deadline);

// Collective: gathers the IPC addresses over `comm`, each with the token of its rank's unique id, which
// proves that the ranks of `comm` are the ranks of this bootstrap.
std::vector<bootstrap::IpcSocket::Address> gatherOverNccl(ncclComm_t comm, bootstrap::Bootstrap& bootstrap,
                                                          Engine& engine, const Token& id,
                                                          const bootstrap::IpcSocket::Address& ipcAddress);

}  // namespace epccl::nccl
