// Lets one definition serve host and device code.
#pragma once

#ifdef __CUDACC__
#define EPCCL_HD __host__ __device__ __forceinline__
#else
#define EPCCL_HD inline
#endif

namespace epccl {

template <class T>
EPCCL_HD constexpr T ceilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
EPCCL_HD constexpr T roundUp(T value, T multiple) {
  return ceilDiv(value, multiple) * multiple;
}

// std::min and std::max take references, which device code cannot bind to host constants.
template <class T>
EPCCL_HD constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
EPCCL_HD constexpr T max(T a, T b) {
  return a < b ? b : a;
}

}  // namespace epccl
