#include "plugin/waiting_kernel.h"

namespace epccl {
namespace {

__global__ void waitFor(const volatile uint64_t* signal, uint64_t* seen) {
  constexpr long long kCycles = 8'000'000'000;
  const long long start = clock64();
  while ((*seen = *signal) == 0 && clock64() - start < kCycles) __nanosleep(1000);
}

__global__ void unused() {}

}  // namespace

cudaError_t launchWaitingKernel(const uint64_t* signal, uint64_t* seen, cudaStream_t stream) {
  waitFor<<<1, 1, 0, stream>>>(signal, seen);
  return cudaGetLastError();
}

cudaError_t launchUnusedKernel() {
  unused<<<1, 1>>>();
  return cudaGetLastError();
}

}  // namespace epccl
