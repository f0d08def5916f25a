#pragma once

#include <nccl.h>

#include <array>
#include <cstddef>
#include <cstdint>

// NCCL's net plugin ABI, versions 8 to 12, and its one-sided ABI, version 13. NCCL's packages ship no header
// for them.
namespace epccl::plugin::abi {

constexpr size_t kHandleBytes = 128;

constexpr int kHostPointer = 1;
constexpr int kCudaPointer = 2;
constexpr int kDmaBufPointer = 4;

constexpr int kLogWarn = 2;
constexpr int kLogInfo = 3;
constexpr int kLogTrace = 5;
constexpr unsigned long kLogInit = 0x1;
constexpr unsigned long kLogNet = 0x10;
constexpr unsigned long kLogAll = ~0UL;

using Logger = void (*)(int level, unsigned long flags, const char* file, int line, const char* format, ...);
using Profiler = void*;  // A function that this plugin never calls.

struct Config {
  int trafficClass;
};

struct PropertiesV8 {
  const char* name;
  const char* pciPath;
  uint64_t guid;
  int ptrSupport;
  int regIsGlobal;
  int speed;
  int port;
  float latency;
  int maxComms;
  int maxRecvs;
  int netDeviceType;
  int netDeviceVersion;
};

// Version 10 has the same.
template <size_t kFusedDevices>
struct PropertiesFromV9 {
  const char* name;
  const char* pciPath;
  uint64_t guid;
  int ptrSupport;
  int regIsGlobal;
  int forceFlush;
  int speed;
  int port;
  float latency;
  int maxComms;
  int maxRecvs;
  int netDeviceType;
  int netDeviceVersion;
  int fusedCount;
  std::array<int, kFusedDevices> fused;
  size_t maxP2pBytes;
  size_t maxCollBytes;
};
using PropertiesV9 = PropertiesFromV9<4>;

struct PropertiesV11 {
  PropertiesV9 common;
  int maxMultiRequestSize;
};

struct PropertiesV12 {
  PropertiesFromV9<8> common;
  int maxMultiRequestSize;
  int16_t railId;
  int16_t planeId;
};

// The runs of entries that all versions share, in their order.
struct Setup {
  ncclResult_t (*accept)(void* listenComm, void** recvComm, void** deviceHandle);
  ncclResult_t (*regMr)(void* comm, void* data, size_t size, int type, void** memory);
  ncclResult_t (*regMrDmaBuf)(void* comm, void* data, size_t size, int type, uint64_t offset, int fd,
                              void** memory);
  ncclResult_t (*deregMr)(void* comm, void* memory);
};

struct Completion {
  ncclResult_t (*iflush)(void* recvComm, int n, void** data, int* sizes, void** memories, void** request);
  ncclResult_t (*test)(void* request, int* done, int* sizes);
  ncclResult_t (*closeSend)(void* sendComm);
  ncclResult_t (*closeRecv)(void* recvComm);
  ncclResult_t (*closeListen)(void* listenComm);
  void* getDeviceMr;
  void* irecvConsumed;
};

template <typename Size, typename Properties>
struct TableUpToV9 {
  const char* name;
  ncclResult_t (*init)(Logger logger);
  ncclResult_t (*devices)(int* count);
  ncclResult_t (*getProperties)(int device, Properties* properties);
  ncclResult_t (*listen)(int device, void* handle, void** listenComm);
  ncclResult_t (*connect)(int device, void* handle, void** sendComm, void** deviceHandle);
  Setup setup;
  ncclResult_t (*isend)(void* sendComm, void* data, Size size, int tag, void* memory, void** request);
  ncclResult_t (*irecv)(void* recvComm, int n, void** data, Size* sizes, int* tags, void** memories,
                        void** request);
  Completion completion;
};
using TableV8 = TableUpToV9<int, PropertiesV8>;

struct TableV9 {
  TableUpToV9<size_t, PropertiesV9> common;
  void* makeVDevice;
};

struct TransferFromV10 {
  ncclResult_t (*isend)(void* sendComm, void* data, size_t size, int tag, void* memory, void* profile,
                        void** request);
  ncclResult_t (*irecv)(void* recvComm, int n, void** data, size_t* sizes, int* tags, void** memories,
                        void** profiles, void** request);
};

struct TableV10 {
  const char* name;
  ncclResult_t (*init)(Logger logger, Profiler profiler);
  ncclResult_t (*devices)(int* count);
  ncclResult_t (*getProperties)(int device, PropertiesV9* properties);
  ncclResult_t (*listen)(int device, void* handle, void** listenComm);
  ncclResult_t (*connect)(int device, Config* config, void* handle, void** sendComm, void** deviceHandle);
  Setup setup;
  TransferFromV10 transfer;
  Completion completion;
  void* makeVDevice;
};

template <typename Properties>
struct TableFromV11 {
  const char* name;
  ncclResult_t (*init)(void** context, uint64_t commId, Config* config, Logger logger, Profiler profiler);
  ncclResult_t (*devices)(int* count);
  ncclResult_t (*getProperties)(int device, Properties* properties);
  ncclResult_t (*listen)(void* context, int device, void* handle, void** listenComm);
  ncclResult_t (*connect)(void* context, int device, void* handle, void** sendComm, void** deviceHandle);
  Setup setup;
  TransferFromV10 transfer;
  Completion completion;
  void* makeVDevice;
  ncclResult_t (*finalize)(void* context);
  void* setNetAttr;
};
using TableV11 = TableFromV11<PropertiesV11>;
using TableV12 = TableFromV11<PropertiesV12>;

constexpr int kGinProxyDevice = 2;
constexpr uint64_t kStrongOrdering = 1;
constexpr uint64_t kSignalsNeverReset = 2;
constexpr uint32_t kSignalIncrement = 1;
constexpr uint32_t kSignalAdd = 2;

struct RmaTableV13 {
  const char* name;
  ncclResult_t (*init)(void** context, uint64_t commId, Logger logger);
  ncclResult_t (*devices)(int* count);
  ncclResult_t (*getProperties)(int device, PropertiesV12* properties);
  ncclResult_t (*listen)(void* context, int device, void* handle, void** listenComm);
  ncclResult_t (*connect)(void* context, void** handles, int ranks, int rank, void* listenComm, void** comm);
  ncclResult_t (*createContext)(void* comm, void* config, void** context, void** deviceHandle);
  ncclResult_t (*regMrSym)(void* comm, void* data, size_t size, int type, uint64_t flags, void** window,
                           void** deviceWindow);
  ncclResult_t (*regMrSymDmaBuf)(void* comm, void* data, size_t size, int type, uint64_t offset, int fd,
                                 uint64_t flags, void** window, void** deviceWindow);
  ncclResult_t (*deregMrSym)(void* comm, void* window);
  ncclResult_t (*destroyContext)(void* context);
  ncclResult_t (*closeColl)(void* comm);
  ncclResult_t (*closeListen)(void* listenComm);
  ncclResult_t (*iput)(void* context, int index, uint64_t fromOffset, void* from, size_t size,
                       uint64_t toOffset, void* to, uint32_t rank, void** request);
  ncclResult_t (*iputSignal)(void* context, int index, uint64_t fromOffset, void* from, size_t size,
                             uint64_t toOffset, void* to, uint32_t rank, uint64_t signalOffset, void* signals,
                             uint64_t value, uint32_t operation, void** request);
  decltype(iput) iget;
  ncclResult_t (*iflush)(void* context, int index, void* window, uint32_t rank, void** request);
  ncclResult_t (*test)(void* comm, void* request, int* done);
  ncclResult_t (*progress)(void* context);
  ncclResult_t (*queryLastError)(void* context, bool* hasError);
  ncclResult_t (*finalize)(void* context);
};

}  // namespace epccl::plugin::abi
