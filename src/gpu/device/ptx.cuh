// Named wrappers for every instruction that plain CUDA C++ does not spell. Inline assembly stands where
// libcu++ has no wrapper that takes a cache policy or that also serves SM80.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include <cstddef>
#include <cstdint>

#include "protocol/signal.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define EPCCL_SM90(...) __VA_ARGS__
#else
#define EPCCL_SM90(...)
#endif

namespace epccl::gpu {

__device__ __forceinline__ std::byte* sharedMemory() {
  extern __shared__ __align__(128) std::byte dynamicShared[];
  return dynamicShared;
}

__device__ __forceinline__ uint32_t sharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Every loop that spins calls this.
__device__ __forceinline__ void relax() { __nanosleep(20); }

// First in a kernel that starts early: until the stream's earlier kernels have ended and their writes are
// visible.
__device__ __forceinline__ void awaitEarlierKernels() {
  EPCCL_SM90(asm volatile("griddepcontrol.wait;" ::: "memory"));
}

// A barrier for `threads` threads, in whole warps. Barrier 0 is __syncthreads().
__device__ __forceinline__ void syncGroup(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same, and whether any of those threads voted.
__device__ __forceinline__ bool anyInGroup(int barrier, int threads, bool vote) {
  uint32_t any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(static_cast<uint32_t>(vote))
               : "memory");
  return any != 0;
}

// ---- Words that other ranks and the host see ----

template <class T>
__device__ __forceinline__ T loadRelaxed(const T* word) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(*const_cast<T*>(word))
      .load(cuda::memory_order_relaxed);
}

template <class T>
__device__ __forceinline__ T loadAcquire(const T* word) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(*const_cast<T*>(word))
      .load(cuda::memory_order_acquire);
}

template <class T>
__device__ __forceinline__ void storeRelaxed(T* word, T value) {
  cuda::atomic_ref<T, cuda::thread_scope_system>(*word).store(value, cuda::memory_order_relaxed);
}

template <class T>
__device__ __forceinline__ void swapIfEqual(T* word, T expected, T value) {
  cuda::atomic_ref<T, cuda::thread_scope_system>(*word).compare_exchange_strong(expected, value,
                                                                                cuda::memory_order_relaxed);
}

// Not __threadfence_system(), which is sequentially consistent and slower.
__device__ __forceinline__ void fenceSystem() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

#if EPCCL_LINK_DELAY_NS
__device__ __forceinline__ void storeSignal(Signal* to, Signal signal) {
  asm volatile("{.reg .b128 s; mov.b128 s, {%1, %2}; st.relaxed.sys.b128 [%0], s;}" ::"l"(to),
               "l"(signal.word), "l"(signal.due)
               : "memory");
}
#endif

// ---- L2 residency ----

// Rings should stay in L2, and rows that are touched once should not push them out.
__device__ __forceinline__ uint64_t ringPolicy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t plainPolicy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t rowPolicy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint4 loadVector(const void* from, uint64_t policy) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(from), "l"(policy)
               : "memory");
  return value;
}

__device__ __forceinline__ void prefetchLine(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

__device__ __forceinline__ void storeVector(void* to, uint4 value, uint64_t policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy)
               : "memory");
}

// Unless `wanted`, the result is whatever its registers held, which saves clearing them.
__device__ __forceinline__ uint4 loadSharedIf(bool wanted, const void* shared) {
  uint4 value;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(sharedAddress(shared)), "r"(static_cast<uint32_t>(wanted))
               : "memory");
  return value;
}

// ---- Asynchronous copies. Addresses and sizes are multiples of 16. ----

// An mbarrier in shared memory: a phase ends once `count` threads have arrived and all expected bytes landed.
class PhaseBarrier {
 public:
  __device__ void init(uint32_t count) { cuda::ptx::mbarrier_init(&state_, count); }
  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  // Whether the phase with this parity has ended. Before the first phase ends, parity 1 has.
  __device__ bool hasEnded(uint32_t parity) { return cuda::ptx::mbarrier_test_wait_parity(&state_, parity); }

  __device__ void wait(uint32_t parity) {
#if __CUDA_ARCH__ >= 900
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
#else
    while (!hasEnded(parity)) relax();
#endif
  }

  // SM90: one thread starts the copy, which holds the phase open until it lands.
  __device__ void bulkLoad(void* shared, const void* global, uint32_t bytes, uint64_t policy) {
    EPCCL_SM90(
        asm volatile("mbarrier.expect_tx.shared.b64 [%3], %2;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], %4;" ::"r"(sharedAddress(shared)),
                     "l"(global), "r"(bytes), "r"(sharedAddress(&state_)), "l"(policy)
                     : "memory"));
  }

  // SM80: holds the phase open until this thread's vectorLoad()s have landed.
  __device__ void awaitVectorLoads() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(sharedAddress(&state_)) : "memory");
  }

 private:
  uint64_t state_;
};

__device__ __forceinline__ void vectorLoad(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(sharedAddress(shared)), "l"(global)
               : "memory");
}

__device__ __forceinline__ void bulkStore(void* global, const void* shared, uint32_t bytes, uint64_t policy) {
  EPCCL_SM90(
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;\n"
                   "cp.async.bulk.commit_group;" ::"l"(global),
                   "r"(sharedAddress(shared)), "r"(bytes), "l"(policy)
                   : "memory"));
}

// This thread's bulk stores have read their shared memory.
__device__ __forceinline__ void awaitBulkReads() {
  EPCCL_SM90(cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{}));
}

// Bulk copies run in their own proxy. These order them after ordinary accesses that this thread has seen.
__device__ __forceinline__ void fenceGlobalForBulk() {
  EPCCL_SM90(cuda::ptx::fence_proxy_async(cuda::ptx::space_global));
}
__device__ __forceinline__ void fenceSharedForBulk() {
  EPCCL_SM90(cuda::ptx::fence_proxy_async(cuda::ptx::space_shared));
}

// ---- Host side ----

inline constexpr int kCompiledArchitectures[] = {__CUDA_ARCH_LIST__};

template <class Params>
cudaError_t loadKernel(void (*kernel)(Params), uint32_t sharedBytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                              static_cast<int>(sharedBytes));
}

// SM90 and later can start blocks `inPairs`, and `early`, while the kernel before them ends.
template <class Params>
cudaError_t launchKernel(void (*kernel)(Params), int blocks, int threads, uint32_t sharedBytes,
                         cudaStream_t stream, const Params& params, bool inPairs = false,
                         bool early = false) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (inPairs) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {2, 1, 1};
  }
  if (early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), sharedBytes, stream, attributes, count};
  void* arguments[] = {const_cast<Params*>(&params)};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
}

}  // namespace epccl::gpu
