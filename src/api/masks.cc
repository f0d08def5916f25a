#include "api/arguments.h"
#include "api/entry.h"

using namespace epccl;
using namespace epccl::api;

namespace {

comm::Communicator& maskingCommunicatorOf(epcclComm_t comm) {
  comm::Communicator& communicator = communicatorOf(comm);
  if (!communicator.map().masking) fail(ncclInvalidUsage, "comm was created without config->masking");
  return communicator;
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
    Engine& engine = maskingCommunicatorOf(comm).engine();
    Buffers(engine, stream).need(mask, true, "mask");
    engine.getMask(mask, stream);
  });
}
