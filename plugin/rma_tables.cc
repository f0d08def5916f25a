// The exported one-sided table, over which NCCL runs its device API (GIN) and its host's one-sided calls.
#include "plugin/entry.h"
#include "plugin/handle.h"
#include "plugin/one_sided.h"
#include "plugin/state.h"

namespace epccl::plugin::rma {
namespace {

// What NCCL's opaque pointers are. A collective comm is a OneSided, and so is each of its contexts: they
// share its connections. A memory handle is a Window.
struct Listening {
  Device& device;
  Listener listener{device.listenAddress()};
};

OneSided& commOf(void* opaque) { return *static_cast<OneSided*>(opaque); }
OneSided::Range rangeOf(void* window, uint64_t offset) {
  return {static_cast<OneSided::Window*>(window), offset};
}

ncclResult_t init(void** context, uint64_t /*commId*/, abi::Logger logger) {
  static char opened = 0;
  *context = nullptr;
  return guarded([&] {
    open(logger);
    *context = &opened;
  });
}

// NCCL 2.30.3 and 2.30.4 would take a plugin's GIN over their own GPU-driven one, which is faster.
ncclResult_t initGin(void** context, uint64_t commId, abi::Logger logger) {
  const ncclResult_t result = init(context, commId, logger);
  if (result != ncclSuccess || !device(0).isConnectX()) return result;
  logInfo("on ConnectX the plugin leaves GIN to NCCL");
  *context = nullptr;
  close();
  return ncclInvalidUsage;
}

ncclResult_t finalize(void* context) { return context != nullptr ? guarded(close) : ncclSuccess; }

// NCCL merges these with the two-sided table's, so over TCP they must not claim GPU memory, although it is
// taken.
ncclResult_t getProperties(int index, abi::PropertiesV12* properties) {
  const ncclResult_t result = getPropertiesV12(index, properties);
  if (result != ncclSuccess) return result;
  properties->common.netDeviceType = abi::kGinProxyDevice;
  // NCCL's queues hold 32 requests for each of these. A kernel that finds one full polls host memory, which
  // slows TCP's copies several times over, so there they hold the 1024 that DeepEP asks for.
  return guarded([&] {
    properties->common.maxRecvs = device(index).info().transport == net::Transport::kTcp ? 32 : kLargestGroup;
  });
}

ncclResult_t listen(void* /*context*/, int index, void* handle, void** listenComm) {
  return guarded([&] {
    std::unique_ptr<Listening> listening(new Listening{device(index)});
    writeHandle(handle, listening->listener.listenHandle());
    *listenComm = listening.release();
  });
}

ncclResult_t connect(void* /*context*/, void** handles, int ranks, int rank, void* listenComm, void** comm) {
  return guarded([&] {
    if (rank < 0 || rank >= ranks) fail(ncclInvalidArgument, "there is no rank {}, only {}", rank, ranks);
    std::vector<ListenHandle> listenHandles;
    for (const void* handle : std::span(handles, ranks))
      listenHandles.push_back(readHandle(handle).listenHandle);
    auto& listening = *static_cast<Listening*>(listenComm);
    *comm = new OneSided(listening.device, listening.listener, std::move(listenHandles), rank);
  });
}

ncclResult_t createContext(void* comm, void* /*config*/, void** context, void** /*deviceHandle*/) {
  *context = comm;
  return ncclSuccess;
}

ncclResult_t destroyContext(void* /*context*/) { return ncclSuccess; }

ncclResult_t regMrSymDmaBuf(void* comm, void* data, size_t size, int type, uint64_t offset, int fd,
                            uint64_t flags, void** window, void** deviceWindow) {
  return guarded([&] {
    const Memory memory{data, size, type != abi::kHostPointer, fd, offset};
    *window = *deviceWindow =
        commOf(comm).addWindow(memory, {.isOrdered = (flags & abi::kStrongOrdering) != 0,
                                        .isOnlyAddedTo = (flags & abi::kSignalsNeverReset) != 0});
  });
}

ncclResult_t regMrSym(void* comm, void* data, size_t size, int type, uint64_t flags, void** window,
                      void** deviceWindow) {
  return regMrSymDmaBuf(comm, data, size, type, 0, -1, flags, window, deviceWindow);
}

ncclResult_t deregMrSym(void* comm, void* window) {
  return guarded([&] { commOf(comm).removeWindow(static_cast<OneSided::Window*>(window)); });
}

ncclResult_t iput(void* context, int /*index*/, uint64_t fromOffset, void* from, size_t size,
                  uint64_t toOffset, void* to, uint32_t rank, void** request) {
  return guarded([&] {
    *request = commOf(context).put(rank, rangeOf(from, fromOffset), rangeOf(to, toOffset), size, {});
  });
}

ncclResult_t iputSignal(void* context, int /*index*/, uint64_t fromOffset, void* from, size_t size,
                        uint64_t toOffset, void* to, uint32_t rank, uint64_t signalOffset, void* signals,
                        uint64_t value, uint32_t operation, void** request) {
  return guarded([&] {
    if (operation != abi::kSignalIncrement && operation != abi::kSignalAdd)
      fail(ncclInvalidArgument, "there is no signal operation {}", operation);
    const OneSided::Signal signal{rangeOf(signals, signalOffset), operation == abi::kSignalAdd ? value : 1};
    *request = commOf(context).put(rank, rangeOf(from, fromOffset), rangeOf(to, toOffset), size, signal);
  });
}

ncclResult_t iget(void* context, int /*index*/, uint64_t fromOffset, void* from, size_t size,
                  uint64_t toOffset, void* to, uint32_t rank, void** request) {
  return guarded(
      [&] { *request = commOf(context).get(rank, rangeOf(from, fromOffset), rangeOf(to, toOffset), size); });
}

// NCCL names its signals, and has none if the kernel asked for none.
ncclResult_t iflush(void* context, int /*index*/, void* /*window*/, uint32_t /*rank*/, void** request) {
  return guarded([&] { *request = commOf(context).flush(); });
}

ncclResult_t test(void* comm, void* request, int* done) {
  *done = 0;
  return guarded([&] { *done = commOf(comm).test(*static_cast<OneSided::Request*>(request)) ? 1 : 0; });
}

ncclResult_t progress(void* context) {
  return guarded([&] { commOf(context).progress(); });
}

ncclResult_t queryLastError(void* context, bool* hasError) {
  *hasError = commOf(context).hasFailed();
  return ncclSuccess;
}

constexpr abi::RmaTableV13 kTable{kName,
                                  init,
                                  countDevices,
                                  getProperties,
                                  listen,
                                  connect,
                                  createContext,
                                  regMrSym,
                                  regMrSymDmaBuf,
                                  deregMrSym,
                                  destroyContext,
                                  destroy<OneSided>,
                                  destroy<Listening>,
                                  iput,
                                  iputSignal,
                                  iget,
                                  iflush,
                                  test,
                                  progress,
                                  queryLastError,
                                  finalize};

}  // namespace

// NCCL 2.30.3 and 2.30.4 look for both names, and later versions for the first.
extern "C" {
[[gnu::visibility("default")]] constinit abi::RmaTableV13 ncclRmaPlugin_v13 = kTable;
[[gnu::visibility("default")]] constinit abi::RmaTableV13 ncclGinPlugin_v13 = [] {
  abi::RmaTableV13 table = kTable;
  table.init = initGin;
  return table;
}();
}

}  // namespace epccl::plugin::rma
