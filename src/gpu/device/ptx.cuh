// Named wrappers for the instructions that plain CUDA C++ does not spell. Inline assembly stands where
// libcu++ has no wrapper that takes a cache policy or that also serves SM80.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include <cstddef>
#include <cstdint>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define EPCCL_SM90(...) __VA_ARGS__
#else
#define EPCCL_SM90(...)
#endif

namespace epccl::gpu {

__device__ __forceinline__ std::byte* sharedMemory() {
  extern __shared__ __align__(128) std::byte dynamicShared[];
  auto address = static_cast<uint32_t>(__cvta_generic_to_shared(dynamicShared));
  asm("mov.u32 %0, %0;" : "+r"(address));
  return static_cast<std::byte*>(__cvta_shared_to_generic(address));
}

// First in a kernel. From SM90 on that address comes from a special register, which the compiler would
// otherwise read again, and wait for, wherever it is used.
__device__ __forceinline__ void pinSharedMemory() {
  asm volatile("" ::"r"(static_cast<uint32_t>(__cvta_generic_to_shared(sharedMemory()))));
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

// First in a kernel that uses programmatic dependent launch: until the stream's earlier kernels have ended
// and their writes are visible.
__device__ __forceinline__ void gridDependencyWait() {
  EPCCL_SM90(asm volatile("griddepcontrol.wait;" ::: "memory"));
}

// Once a thread of each block has come here, the stream's next kernel may start, and wait for this one to
// end. On a GPU that ranks share it may take a peer's SMs, so the block must have nothing more to wait for.
__device__ __forceinline__ void launchDependents() {
  EPCCL_SM90(asm volatile("griddepcontrol.launch_dependents;"));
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

// Makes this thread's earlier relaxed loads acquire. From SM90 on it does not wait for any store.
__device__ __forceinline__ void fenceAcquire() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.sys;" ::: "memory");
#else
  fenceSystem();
#endif
}

// Two words in one access.
__device__ __forceinline__ void storeRelaxedPair(uint64_t* words, uint64_t first, uint64_t second) {
  asm volatile("{.reg .b128 s; mov.b128 s, {%1, %2}; st.relaxed.sys.global.b128 [%0], s;}" ::"l"(words),
               "l"(first), "l"(second)
               : "memory");
}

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

// Each of these is one access, which nobody sees half done. A store takes a predicate, since a branch around
// it may miss the instruction cache. What is loaded is needed no more, so it should leave the L2 first.
__device__ __forceinline__ void storePacket(void* to, uint4 packet, bool wanted) {
  asm volatile(
      "{.reg .pred p; .reg .b128 s; .reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4}; mov.b128 s, "
      "{a, b};"
      " setp.ne.u32 p, %5, 0; @p st.relaxed.sys.global.b128 [%0], s;}" ::"l"(to),
      "r"(packet.x), "r"(packet.y), "r"(packet.z), "r"(packet.w), "r"(static_cast<uint32_t>(wanted))
      : "memory");
}

__device__ __forceinline__ void storeWord(void* to, uint2 word, bool wanted = true) {
  asm volatile(
      "{.reg .pred p; .reg .b64 w; mov.b64 w, {%1, %2}; setp.ne.u32 p, %3, 0; @p st.relaxed.sys.global.b64 "
      "[%0], w;}" ::"l"(to),
      "r"(word.x), "r"(word.y), "r"(static_cast<uint32_t>(wanted))
      : "memory");
}

__device__ __forceinline__ uint4 loadPacket(const void* from) {
  uint4 packet;
  asm volatile(
      "{.reg .b128 s; .reg .b64 a, b; ld.relaxed.sys.global.L2::cache_hint.b128 s, [%4], %5; mov.b128 {a, "
      "b}, s;"
      " mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b;}"
      : "=r"(packet.x), "=r"(packet.y), "=r"(packet.z), "=r"(packet.w)
      : "l"(from), "l"(rowPolicy())
      : "memory");
  return packet;
}

__device__ __forceinline__ uint2 loadWord(const void* from) {
  uint2 word;
  asm volatile("{.reg .b64 w; ld.relaxed.sys.global.L2::cache_hint.b64 w, [%2], %3; mov.b64 {%0, %1}, w;}"
               : "=r"(word.x), "=r"(word.y)
               : "l"(from), "l"(rowPolicy())
               : "memory");
  return word;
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

}  // namespace epccl::gpu
