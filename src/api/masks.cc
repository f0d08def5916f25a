#include "api/arguments.h"
#include "api/entry.h"
#include "bootstrap/unique_id.h"

using namespace epccl;
using namespace epccl::api;

namespace {

comm::Communicator& maskingCommunicatorOf(epcclComm_t comm) {
  comm::Communicator& communicator = communicatorOf(comm);
  if (!communicator.map().masking) fail(ncclInvalidUsage, "comm was created without config->masking");
  return communicator;
}

void writeMask(const std::bitset<EPCCL_MAX_RANKS>& out, int ranks, int32_t* mask) {
  for (int rank = 0; mask != nullptr && rank < ranks; ++rank) mask[rank] = out[rank] ? 1 : 0;
}

}  // namespace

ncclResult_t epcclCommSetMask(epcclComm_t comm, int rank, int masked, cudaStream_t stream) {
  return enter(__func__, [&] {
    comm::Communicator& communicator = maskingCommunicatorOf(comm);
    checkRange(rank, -1, communicator.ranks() - 1, "rank", "-1 is all other ranks");
    communicator.status().check();
    communicator.engine().setMask(rank, masked != 0, stream);
  });
}

ncclResult_t epcclCommGetMask(epcclComm_t comm, int32_t* mask, cudaStream_t stream) {
  return enter(__func__, [&] {
    comm::Communicator& communicator = maskingCommunicatorOf(comm);
    if (communicator.status().isSuspended()) communicator.status().check();
    Engine& engine = communicator.engine();
    Buffers(engine, stream).need(mask, true, "mask");
    engine.getMask(mask, stream);
  });
}

ncclResult_t epcclCommAgree(epcclComm_t comm, int32_t* mask, int* changed, cudaStream_t stream) {
  return enter(__func__, [&] {
    comm::Communicator& communicator = maskingCommunicatorOf(comm);
    required(changed, "changed");
    const comm::Communicator::Verdict verdict = communicator.agree(stream);
    writeMask(verdict.out, communicator.ranks(), mask);
    *changed = verdict.hasChanged ? 1 : 0;
  });
}

ncclResult_t epcclCommGetToken(epcclComm_t comm, epcclUniqueId* token) {
  return enter(__func__, [&] {
    const ListenHandle handle = maskingCommunicatorOf(comm).token();
    required(token, "token") = bootstrap::makeToken(handle);
  });
}

ncclResult_t epcclCommAdmit(epcclComm_t comm, double seconds, int32_t* mask, cudaStream_t stream) {
  return enter(__func__, [&] {
    comm::Communicator& communicator = maskingCommunicatorOf(comm);
    if (seconds != 0) comm::checkTimeout(seconds, "seconds");
    writeMask(communicator.admit(seconds, stream), communicator.ranks(), mask);
  });
}
