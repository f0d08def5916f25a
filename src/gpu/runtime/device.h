// What all of a process's ranks on one GPU share.
//
// A rank's kernel may be waiting for a call that another thread has yet to make, so that thread must never
// wait for the GPU as a whole, as cudaFree, cudaFreeHost, loading a kernel and the legacy stream all do. Only
// opening a Device and closing it wait like that, and then no kernel of this library runs in its context.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "engine/engine.h"
#include "gpu/runtime/context.h"

namespace epccl::gpu {

struct DeviceTraits {
  int ordinal;
  DeviceUuid uuid;
  int sms;
  uint32_t sharedBytes;  // the most that a block may opt in to
  std::string pciBusId;
};

class Device {
 public:
  using KernelLoader = void (*)(const DeviceTraits&);

  // Open for as long as an engine or a block of memory refers to it. Only the call that finds it closed runs
  // `loadKernels`, with the GPU current.
  static std::shared_ptr<Device> open(int ordinal, KernelLoader loadKernels);

  Device(int ordinal, KernelLoader loadKernels);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const Context& context() const { return context_; }
  const DeviceTraits& traits() const { return traits_; }
  cudaStream_t stream() const { return stream_; }  // for work that waits for nothing

  void* allocate(size_t bytes);
  void free(void* block) noexcept;
  void* allocatePinned(size_t bytes);
  void recyclePinned(void* block, size_t bytes) noexcept;
  // Pinned too, but the pages can be given back alone. Unpinning may wait for the whole GPU.
  void* allocatePages(size_t bytes);
  void pin(void* pages, size_t bytes);
  void unpin(void* pages, size_t bytes);
  void recyclePages(void* pages, size_t bytes) noexcept;  // pinned ones
  void copy(void* to, const void* from, size_t bytes);
  void clear(void* memory, size_t bytes);

 private:
  void close() noexcept;

  Context context_;
  DeviceTraits traits_{};
  // One for all ranks: streams share a few hardware queues, where a waiting kernel holds up the others.
  cudaStream_t stream_ = nullptr;
  // Private, because the default pool may hand out a block that is free only once another stream catches up.
  cudaMemPool_t pool_ = nullptr;
  std::mutex pinnedMutex_;
  std::multimap<size_t, void*> idlePinned_;
  std::multimap<size_t, void*> idlePages_;
};

}  // namespace epccl::gpu
