// Asynchronous copies: TMA (cp.async.bulk) from SM90 on, cp.async on SM80, and the mbarrier on which they
// complete. Addresses and sizes are multiples of 16.
#pragma once

#include "gpu/device/ptx.cuh"

namespace epccl::gpu {

// It lies in shared memory. A phase ends once `count` threads have arrived and all expected bytes landed.
class Mbarrier {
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

  // SM90: one thread starts the TMA copy, which holds the phase open until it lands. SM120 would make a
  // system call of a copy to shared::cluster.
  __device__ void tmaLoad(void* shared, const void* global, uint32_t bytes, uint64_t policy) {
    EPCCL_SM90(
        asm volatile("mbarrier.expect_tx.shared.b64 [%3], %2;\n"
                     "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                     " [%0], [%1], %2, [%3], %4;" ::"r"(sharedAddress(shared)),
                     "l"(global), "r"(bytes), "r"(sharedAddress(&state_)), "l"(policy)
                     : "memory"));
  }

  // SM80: holds the phase open until this thread's cpAsync()s have landed.
  __device__ void awaitCpAsync() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(sharedAddress(&state_)) : "memory");
  }

 private:
  uint64_t state_;
};

__device__ __forceinline__ void cpAsync(void* shared, const void* global, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(sharedAddress(shared)),
               "l"(global), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void tmaStore(void* global, const void* shared, uint32_t bytes, uint64_t policy) {
  EPCCL_SM90(
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;\n"
                   "cp.async.bulk.commit_group;" ::"l"(global),
                   "r"(sharedAddress(shared)), "r"(bytes), "l"(policy)
                   : "memory"));
}

// This thread's TMA stores have read their shared memory.
__device__ __forceinline__ void awaitTmaReads() {
  EPCCL_SM90(cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<0>{}));
}

// And their writes have landed.
__device__ __forceinline__ void awaitTmaWrites() {
  EPCCL_SM90(cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{}));
}

// A hint, from SM90 on: one thread has the bytes brought into the L2.
__device__ __forceinline__ void tmaPrefetch(const void* global, uint32_t bytes, uint64_t policy) {
  EPCCL_SM90(asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global),
                          "r"(bytes), "l"(policy)));
}

// TMA runs in the async proxy. These order it after ordinary accesses that this thread has seen.
__device__ __forceinline__ void fenceGlobalForTma() {
  EPCCL_SM90(cuda::ptx::fence_proxy_async(cuda::ptx::space_global));
}
__device__ __forceinline__ void fenceSharedForTma() {
  EPCCL_SM90(cuda::ptx::fence_proxy_async(cuda::ptx::space_shared));
}

}  // namespace epccl::gpu
