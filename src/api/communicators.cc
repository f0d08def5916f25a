// The public functions that make, end and query communicators.
#include <algorithm>

#include "api/arguments.h"
#include "api/entry.h"
#include "bootstrap/unique_id.h"
#include "comm/creation.h"
#include "comm/engines.h"

using namespace epccl;
using namespace epccl::api;

namespace {

comm::Options readOptions(const epcclConfig_t* config, int ranks) {
  const epcclConfig_t defaults = EPCCL_CONFIG_INITIALIZER;
  return comm::resolveOptions(config != nullptr ? readStruct(config, defaults, "config") : defaults, ranks);
}

// Checks the arguments of a call that holds bootstrap rounds, and clears its result.
template <class T>
comm::Communicator& readyForRounds(bootstrap::Purpose purpose, epcclComm_t comm, T** result,
                                   const char* name) {
  try {
    required(result, name) = nullptr;
  } catch (const Error& error) {
    if (comm != nullptr) comm->communicator->rejectCollective(purpose, error.what());
    throw;
  }
  return communicatorOf(comm);
}

}  // namespace

ncclResult_t epcclGetUniqueId(epcclUniqueId* id) {
  return enter(__func__, [&] {
    required(id, "id");
    *id = bootstrap::makeUniqueId(socketInterfaces().front().address);
  });
}

ncclResult_t epcclCommInitRank(epcclComm_t* comm, int nranks, epcclUniqueId id, int rank, ncclComm_t ncclComm,
                               const epcclConfig_t* config) {
  return enter(__func__, [&] {
    comm::InitArgs args{.rank = rank, .ranks = nranks, .ncclComm = ncclComm};
    comm::Options options{};
    try {
      required(comm, "comm") = nullptr;
      checkRange(nranks, 1, EPCCL_MAX_RANKS, "nranks");
      checkRange(rank, 0, nranks - 1, "rank");
      args.id = bootstrap::listenHandleOf(id);
      options = readOptions(config, nranks);
    } catch (const Error& error) {
      comm::withdraw(id, rank, nranks, error.what());
      throw;
    }
    *comm = new epcclComm{std::make_shared<comm::Communicator>(args, options)};
  });
}

ncclResult_t epcclCommInitAll(epcclComm_t* comms, int nranks, const int* devices, const ncclComm_t* ncclComms,
                              const epcclConfig_t* config) {
  return enter(__func__, [&] {
    required(comms, "comms");
    checkRange(nranks, 1, EPCCL_MAX_RANKS, "nranks");
    std::fill_n(comms, nranks, nullptr);
    comm::Options options = readOptions(config, nranks);
    options.device = comm::settleDevice(options.device);
    for (int rank = 0; rank < nranks && devices != nullptr && options.device == epcclDeviceCuda; ++rank) {
      if (devices[rank] < 0) fail(ncclInvalidArgument, "devices[{}] is {}", rank, devices[rank]);
    }

    std::vector<std::unique_ptr<epcclComm>> made;
    for (auto& communicator : comm::createAllRanks(nranks, devices, ncclComms, options)) {
      made.push_back(std::make_unique<epcclComm>(epcclComm{std::move(communicator)}));
    }
    for (std::unique_ptr<epcclComm>& handle : made) *comms++ = handle.release();
  });
}

ncclResult_t epcclCommJoin(epcclComm_t* comm, epcclUniqueId token, int rank, const epcclConfig_t* config) {
  return enter(__func__, [&] {
    required(comm, "comm") = nullptr;
    checkRange(rank, 0, EPCCL_MAX_RANKS - 1, "rank");
    const ListenHandle handle = bootstrap::listenHandleOfToken(token);
    *comm = new epcclComm{std::make_shared<comm::Communicator>(handle, rank, readOptions(config, 1))};
  });
}

ncclResult_t epcclCommSuspend(epcclComm_t comm, cudaStream_t stream) {
  return enter(__func__, [&] { communicatorOf(comm).suspend(stream); });
}

ncclResult_t epcclCommResume(epcclComm_t comm) {
  return enter(__func__, [&] { communicatorOf(comm).resume(); });
}

ncclResult_t epcclCommDestroy(epcclComm_t comm) {
  return enter(__func__, [&] {
    if (comm == nullptr) return;
    comm->communicator->checkProcess();
    std::unique_ptr<epcclComm>(comm)->communicator->close();
  });
}

ncclResult_t epcclCommAbort(epcclComm_t comm) {
  return enter(__func__, [&] { communicatorOf(comm).abort(); });
}

ncclResult_t epcclCommRefuse(epcclComm_t comm, const char* reason) {
  return enter(__func__,
               [&] { communicatorOf(comm).status().rejectedCalls().note(&required(reason, "reason")); });
}

ncclResult_t epcclCommGetAsyncError(epcclComm_t comm, ncclResult_t* asyncError) {
  return enter(__func__, [&] {
    status::Status& status = communicatorOf(comm).status();
    required(asyncError, "asyncError");
    std::optional<Error> error = status.finalError();
    if (!error) error = status.takeRecoverable();
    *asyncError = error ? report(nullptr, error->code(), error->what()) : ncclSuccess;
  });
}

ncclResult_t epcclCommSetTimeout(epcclComm_t comm, double seconds) {
  return enter(__func__, [&] {
    status::Status& status = communicatorOf(comm).status();
    comm::checkTimeout(seconds, "seconds");
    status.setTimeout(seconds);
  });
}

ncclResult_t epcclCommGetNccl(epcclComm_t comm, ncclComm_t* ncclComm) {
  return enter(__func__, [&] {
    *ncclComm = readyForRounds(bootstrap::Purpose::kGetNccl, comm, ncclComm, "ncclComm").nccl();
  });
}

ncclResult_t epcclCommGetInfo(epcclComm_t comm, epcclCommInfo_t* info) {
  return enter(__func__, [&] {
    const comm::Communicator& communicator = communicatorOf(comm);
    writeStruct(info,
                {.rank = communicator.rank(),
                 .nranks = communicator.ranks(),
                 .nodes = communicator.nodes(),
                 .device = communicator.isSynchronous() ? epcclDeviceHost : epcclDeviceCuda,
                 .cudaDevice = communicator.engine().cudaDevice(),
                 .sms = communicator.engine().defaultSms(),
                 .reusesNccl = communicator.reusesNccl() ? 1 : 0,
                 .workspaceBytes = communicator.map().bytes,
                 .node = communicator.node(),
                 .linkRings = communicator.linkRings(),
                 .nic = communicator.nic()},
                "info");
  });
}

ncclResult_t epcclCommGetStats(epcclComm_t comm, epcclCommStats_t* stats) {
  return enter(__func__, [&] { writeStruct(stats, communicatorOf(comm).stats(), "stats"); });
}

ncclResult_t epcclMemAlloc(epcclComm_t comm, void** pointer, size_t bytes) {
  return enter(__func__, [&] {
    *pointer =
        readyForRounds(bootstrap::Purpose::kMemAlloc, comm, pointer, "pointer").allocateRegistered(bytes);
  });
}

ncclResult_t epcclMemFree(epcclComm_t comm, void* pointer) {
  return enter(__func__, [&] {
    memory::BufferRegistry& registry = communicatorOf(comm).registry();
    if (pointer != nullptr) registry.free(pointer);
  });
}
