// The interface behind which the GPU and CPU engines stand. The communicator does the checking and the
// talking between ranks; an engine runs calls on its allocator's memory. Failures throw Error.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/error.h"
#include "engine/allocator.h"
#include "protocol/calls.h"
#include "protocol/fault.h"
#include "protocol/id_counts.h"
#include "protocol/proxy_channel.h"
#include "protocol/workspace.h"

namespace epccl {

struct BalanceCall;
struct ReplicaTransferCall;

// An address that is set aside but has no memory, which a graph that allocates may yet give it.
struct UnmappedError : Error {
  using Error::Error;
};

using DeviceUuid = std::array<uint8_t, 16>;  // all zero for the CPU

struct Wiring {
  int rank;
  WorkspaceMap map;
  std::span<std::byte* const> workspaces;  // [R], this rank's view of each; null on other nodes
  StatusBlock* status;                     // in allocateHost() memory
  int ranksOnDevice;                       // that share this rank's GPU, itself included
  int sms;                                 // the configured default; 0: automatic
  ProxyChannel proxy;
  std::optional<int> linkRate;  // GB/s each way of the NVLink to other GPUs; 0 without any
};

class Engine {
 public:
  virtual ~Engine() = default;

  virtual int cudaDevice() const = 0;  // -1 for the CPU
  virtual DeviceUuid uuid() const = 0;
  virtual std::string pciBusId() const { return {}; }  // as sysfs spells it
  // Ring bytes that suit the route; `ranksOnDevice` is the least over all ranks.
  virtual uint64_t defaultRingBytes(int ranks, int ranksOnDevice) const = 0;

  virtual Allocator& allocator() = 0;

  // Throws, naming the argument, unless the engine can use memory at `pointer`; see also UnmappedError.
  virtual void checkPointer(const void* pointer, const char* name) const = 0;
  virtual bool isCapturing(cudaStream_t stream) const = 0;

  virtual void attach(const Wiring& wiring) = 0;  // before any call, and again whenever the peers change
  virtual int defaultSms() const = 0;
  virtual const char* latestKernel() const = 0;  // for epcclCommStats_t

  // Faults found while a call runs go to the StatusBlock.
  virtual void run(const DispatchCall& call, cudaStream_t stream) = 0;
  virtual void run(const CombineCall& call, cudaStream_t stream) = 0;
  virtual void run(const AllToAllCall& call, cudaStream_t stream) = 0;
  virtual void run(const BalanceCall& call, cudaStream_t stream) = 0;
  virtual void run(const ReplicaTransferCall& call, cudaStream_t stream) = 0;
  virtual void follow(cudaStream_t /*stream*/) {}  // orders the stream after the calls made so far
  // Masking, in stream order. Rank -1 is all other ranks, and kMaskEvicted stays. `mask` gets 0 or 1 a rank.
  virtual void setMask(int rank, bool masked, cudaStream_t stream) = 0;
  virtual void getMask(int32_t* mask, cudaStream_t stream) = 0;
  virtual void countIds(const IdCountsCall& call, cudaStream_t stream) = 0;
  virtual void drain() = 0;  // waits for the eager calls made so far
};

}  // namespace epccl
