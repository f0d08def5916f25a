// The exported two-sided tables: each entry converts its arguments, calls the two-sided stack, and turns
// errors into results.

#include <utility>

#include "plugin/entry.h"
#include "plugin/state.h"

namespace epccl::plugin {
namespace {

// What NCCL's opaque pointers are. A send or receive comm is a Connection, a request a Request.
using Context = Options;
using MemoryHandle = std::shared_ptr<const net::Region>;

template <typename End>
End& as(void* comm) {
  return static_cast<End&>(*static_cast<Connection*>(comm));
}

// An empty buffer may come with any memory handle.
template <typename Size>
Buffer bufferOf(void* data, Size size, int tag, void* memory) {
  if (std::cmp_less(size, 0)) fail(ncclInvalidArgument, "a buffer cannot have {} bytes", size);
  const bool registered = size != 0 && memory != nullptr;
  return {data, static_cast<size_t>(size), registered ? static_cast<MemoryHandle*>(memory)->get() : nullptr,
          tag};
}

ncclResult_t initV8(abi::Logger logger) {
  return guarded([&] { open(logger); });
}

ncclResult_t initV10(abi::Logger logger, abi::Profiler /*profiler*/) { return initV8(logger); }

Options optionsOf(const abi::Config* config) {
  return {.trafficClass = config != nullptr ? config->trafficClass : -1};
}

ncclResult_t initV11(void** context, uint64_t /*commId*/, abi::Config* config, abi::Logger logger,
                     abi::Profiler /*profiler*/) {
  *context = nullptr;
  return guarded([&] {
    auto made = std::make_unique<Context>(optionsOf(config));
    open(logger);
    *context = made.release();
  });
}

// Some NCCL versions call this even after a failed init.
ncclResult_t finalize(void* context) {
  if (context == nullptr) return ncclSuccess;
  delete static_cast<Context*>(context);
  return guarded(close);
}

template <typename Properties>
ncclResult_t getProperties(int index, Properties* properties) {
  if constexpr (requires { properties->common; }) {
    properties->maxMultiRequestSize = 1;
    if constexpr (requires { properties->railId; }) properties->railId = properties->planeId = -1;
    return getProperties(index, &properties->common);
  } else {
    return guarded([&] {
      constexpr int kMostComms = 65536;
      const net::DeviceInfo& info = device(index).info();
      *properties = {.name = info.name.c_str(),
                     .pciPath = info.pciPath.empty() ? nullptr : device(index).cardPath().c_str(),
                     .guid = info.guid,
                     .ptrSupport = abi::kHostPointer | (info.gpuByPeerMemory ? abi::kCudaPointer : 0) |
                                   (info.gpuByDmaBuf ? abi::kDmaBufPointer : 0),
                     .regIsGlobal = info.transport == net::Transport::kVerbs ? 1 : 0,
                     .speed = info.megabitsPerSecond,
                     .port = info.port,
                     .maxComms = kMostComms,
                     .maxRecvs = static_cast<int>(device(index).largestGroup())};
      if constexpr (requires { properties->fused; }) {
        properties->forceFlush = info.isDataDirect ? 1 : 0;
        properties->fusedCount = 1;
        properties->fused[0] = index;
        properties->maxP2pBytes = properties->maxCollBytes = kLargestMessage;
      }
    });
  }
}

ncclResult_t listenV8(int index, void* handle, void** listenComm) {
  return guarded([&] {
    Device& chosen = device(index);
    const bool reachesGpu = chosen.info().gpuByPeerMemory || chosen.info().gpuByDmaBuf;
    auto acceptor = std::make_unique<Acceptor>(chosen, Options{.flushes = reachesGpu});
    writeHandle(handle, acceptor->listenHandle());
    *listenComm = acceptor.release();
  });
}

ncclResult_t listenV11(void* /*context*/, int index, void* handle, void** listenComm) {
  return listenV8(index, handle, listenComm);
}

ncclResult_t connectWith(const Options& options, int index, void* handle, void** sendComm) {
  *sendComm = nullptr;
  return guarded([&] { *sendComm = static_cast<Connection*>(connect(index, handle, options).release()); });
}

ncclResult_t connectV8(int index, void* handle, void** sendComm, void** /*deviceHandle*/) {
  return connectWith({}, index, handle, sendComm);
}

ncclResult_t connectV10(int index, abi::Config* config, void* handle, void** sendComm,
                        void** /*deviceHandle*/) {
  return connectWith(optionsOf(config), index, handle, sendComm);
}

ncclResult_t connectV11(void* context, int index, void* handle, void** sendComm, void** /*deviceHandle*/) {
  return connectWith(context != nullptr ? *static_cast<Context*>(context) : Context(), index, handle,
                     sendComm);
}

ncclResult_t accept(void* listenComm, void** recvComm, void** /*deviceHandle*/) {
  *recvComm = nullptr;
  return guarded(
      [&] { *recvComm = static_cast<Connection*>(static_cast<Acceptor*>(listenComm)->poll().release()); });
}

ncclResult_t regMrDmaBuf(void* comm, void* data, size_t size, int type, uint64_t offset, int fd,
                         void** memory) {
  return guarded([&] {
    const net::Memory wanted{data, size, type != abi::kHostPointer, fd, offset};
    *memory = new MemoryHandle(as<Connection>(comm).device().registerMemory(wanted));
  });
}

ncclResult_t regMr(void* comm, void* data, size_t size, int type, void** memory) {
  return regMrDmaBuf(comm, data, size, type, 0, -1, memory);
}

ncclResult_t deregMr(void* /*comm*/, void* memory) { return destroy<MemoryHandle>(memory); }

template <typename Size>
ncclResult_t isendV8(void* sendComm, void* data, Size size, int tag, void* memory, void** request) {
  *request = nullptr;
  return guarded([&] { *request = as<Sender>(sendComm).send(bufferOf(data, size, tag, memory)); });
}

ncclResult_t isendV10(void* sendComm, void* data, size_t size, int tag, void* memory, void* /*profile*/,
                      void** request) {
  return isendV8(sendComm, data, size, tag, memory, request);
}

template <typename Size>
ncclResult_t irecvV8(void* recvComm, int n, void** data, Size* sizes, int* tags, void** memories,
                     void** request) {
  *request = nullptr;  // It may arrive holding a hint.
  return guarded([&] {
    std::array<Buffer, kLargestGroup> group;
    const auto count = static_cast<size_t>(n);
    if (count > group.size()) fail(ncclInvalidArgument, "a receive cannot have {} buffers", n);
    for (size_t i = 0; i < count; ++i) group[i] = bufferOf(data[i], sizes[i], tags[i], memories[i]);
    *request = as<Receiver>(recvComm).receive({group.data(), count});
  });
}

ncclResult_t irecvV10(void* recvComm, int n, void** data, size_t* sizes, int* tags, void** memories,
                      void** /*profiles*/, void** request) {
  return irecvV8(recvComm, n, data, sizes, tags, memories, request);
}

// The buffers of a group lie on one GPU, so one read flushes them all.
ncclResult_t iflush(void* recvComm, int n, void** data, int* sizes, void** memories, void** request) {
  *request = nullptr;
  int last = n - 1;
  while (last >= 0 && sizes[last] == 0) --last;
  if (last < 0) return ncclSuccess;
  return guarded(
      [&] { *request = as<Receiver>(recvComm).flush(bufferOf(data[last], sizes[last], 0, memories[last])); });
}

ncclResult_t test(void* opaque, int* done, int* sizes) {
  *done = 0;
  return guarded([&] {
    auto& request = *static_cast<Request*>(opaque);
    if (!request.test()) return;
    *done = 1;
    for (size_t i = 0; sizes != nullptr && i < request.count; ++i)
      sizes[i] = static_cast<int>(request.sizes[i]);
  });
}

constexpr abi::Setup kSetup{accept, regMr, regMrDmaBuf, deregMr};
constexpr abi::TransferFromV10 kTransfer{isendV10, irecvV10};
constexpr abi::Completion kCompletion{iflush, test, destroy<Connection>, destroy<Connection>,
                                      destroy<Acceptor>};

template <typename Size, typename Properties>
constexpr abi::TableUpToV9<Size, Properties> kUpToV9{
    kName, initV8, countDevices, getProperties, listenV8, connectV8, kSetup, isendV8, irecvV8, kCompletion};

template <typename Properties>
constexpr abi::TableFromV11<Properties> kFromV11{kName,       initV11,    countDevices, getProperties,
                                                 listenV11,   connectV11, kSetup,       kTransfer,
                                                 kCompletion, nullptr,    finalize};

}  // namespace

ncclResult_t countDevices(int* count) {
  return guarded([&] { *count = deviceCount(); });
}

ncclResult_t getPropertiesV12(int index, abi::PropertiesV12* properties) {
  return getProperties(index, properties);
}

// Not const: NCCL's loaders take the tables as writable.
extern "C" {
[[gnu::visibility("default")]] constinit abi::TableV8 ncclNetPlugin_v8 = kUpToV9<int, abi::PropertiesV8>;
[[gnu::visibility("default")]] constinit abi::TableV9 ncclNetPlugin_v9{kUpToV9<size_t, abi::PropertiesV9>};
[[gnu::visibility("default")]] constinit abi::TableV10 ncclNetPlugin_v10{
    kName, initV10, countDevices, getProperties, listenV8, connectV10, kSetup, kTransfer, kCompletion};
[[gnu::visibility("default")]] constinit abi::TableV11 ncclNetPlugin_v11 = kFromV11<abi::PropertiesV11>;
[[gnu::visibility("default")]] constinit abi::TableV12 ncclNetPlugin_v12 = kFromV11<abi::PropertiesV12>;
}

}  // namespace epccl::plugin
