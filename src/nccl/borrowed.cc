#include "nccl/borrowed.h"

#include <cuda_runtime_api.h>

#include "bootstrap/client.h"
#include "gpu/runtime/check.h"
#include "nccl/library.h"

namespace epccl::nccl {
namespace {

struct Entry {
  Token id;
  bootstrap::IpcSocket::Address ipcAddress;
};

// Shared with the thread that runs it: an all-gather that hangs cannot be cancelled without aborting `comm`.
struct AllGather {
  void run(const NcclLibrary& nccl, ncclComm_t comm, int rank, bool onGpu, double timeoutSeconds) {
    std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream(nullptr, cudaStreamDestroy);
    if (onGpu) {
      cudaStream_t made = nullptr;
      gpu::check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
      stream.reset(made);
    }
    const ncclResult_t issued =
        nccl.allGather(entries() + rank, entries(), sizeof(Entry), ncclUint8, comm, stream.get());
    nccl.check(nccl.settle(issued, comm, Deadline::after(timeoutSeconds, &abandoned)), "ncclAllGather");
    if (stream) gpu::check(cudaStreamSynchronize(stream.get()), "cudaStreamSynchronize");
  }
  [[nodiscard]] Entry* entries() const { return reinterpret_cast<Entry*>(buffer->data()); }

  // Host memory, which every GPU of the process can reach, as NCCL may expect of a user's buffer.
  std::unique_ptr<Memory> buffer;
  std::atomic<bool> abandoned = false;
};

}  // namespace

Ballot fillBallot(ncclComm_t comm, bool reuseAllowed, int engineDevice, const Deadline& deadline) {
  if (!reuseAllowed) return {Ballot::State::kSwitchedOff};
  if (comm == nullptr) return {Ballot::State::kNull};
  const std::optional<NcclLibrary> nccl = NcclLibrary::alreadyLoaded();
  if (!nccl) return {Ballot::State::kNoLibrary};

  Ballot ballot{.state = Ballot::State::kLive, .engineDevice = engineDevice};
  ncclResult_t result = nccl->settle(ncclInProgress, comm, deadline);
  if (result == ncclSuccess) result = nccl->commCount(comm, &ballot.ranks);
  if (result == ncclSuccess) result = nccl->commUserRank(comm, &ballot.rank);
  if (result == ncclSuccess) result = nccl->commCuDevice(comm, &ballot.device);
  return result == ncclSuccess ? ballot : Ballot{Ballot::State::kUnhealthy, result};
}

std::vector<bootstrap::IpcSocket::Address> gatherOverNccl(ncclComm_t comm, bootstrap::Bootstrap& bootstrap,
                                                          Engine& engine, const Token& id,
                                                          const bootstrap::IpcSocket::Address& ipcAddress) {
  const NcclLibrary nccl = NcclLibrary::load();
  const int rank = bootstrap.rank();
  const auto gather = std::make_shared<AllGather>();
  gather->buffer = engine.allocator().allocateHost(bootstrap.ranks() * sizeof(Entry));
  gather->entries()[rank] = {id, ipcAddress};

  // A collective that a failed peer never joins would leave the caller's communicator stuck.
  bootstrap.barrier();
  const Deadline deadline = bootstrap.deadline();
  const auto run = [=, onGpu = engine.cudaDevice() >= 0, seconds = bootstrap.timeoutSeconds()] {
    gather->run(nccl, comm, rank, onGpu, seconds);
  };
  try {
    runAside(engine.cudaDevice(), run, [&] {
      bootstrap.checkWhile(deadline, "in an all-gather on ncclComm; is it the same one on all ranks?");
    });
  } catch (...) {
    gather->abandoned = true;
    throw;
  }

  std::vector<bootstrap::IpcSocket::Address> ipcAddresses;
  for (const Entry& entry : std::span(gather->entries(), bootstrap.ranks())) {
    if (entry.id != id) {
      fail(ncclInvalidUsage,
           "rank {} of ncclComm holds another epccl id; ncclComm joins other ranks than these",
           ipcAddresses.size());
    }
    ipcAddresses.push_back(entry.ipcAddress);
  }
  return ipcAddresses;
}

}  // namespace epccl::nccl
