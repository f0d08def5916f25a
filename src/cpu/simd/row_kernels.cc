#include "cpu/simd/row_kernels.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "cpu/simd/element_loops.h"

namespace epccl::cpu {
namespace {

// A smaller output is likely to be in cache still when the caller reads it.
constexpr int64_t kLeastStreamedBytes = 4 << 20;
// Streaming part of a cache line is slow, and shorter rows have too many such parts.
constexpr int64_t kLeastStreamedRowBytes = 1024;

template <size_t kBytes>
void copyElements(std::byte* to, int64_t toStride, const std::byte* from, int64_t fromStride, int64_t count) {
  constexpr auto kStep = static_cast<int64_t>(kBytes);
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * toStride * kStep, from + i * fromStride * kStep, kBytes);
}

#if defined(__x86_64__)
void streamBytes(std::byte* to, const std::byte* from, size_t bytes) {
  constexpr size_t kVector = sizeof(__m128i);
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kVector);
  std::memcpy(to, from, head);
  size_t done = head;
#pragma GCC unroll 4
  for (; done + kVector <= bytes; done += kVector) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
  std::memcpy(to + done, from + done, bytes - done);
}
void orderStreamed() { _mm_sfence(); }
#else
void streamBytes(std::byte* to, const std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); }
void orderStreamed() {}
#endif

}  // namespace

OutputStores::OutputStores(int64_t rows, int64_t rowBytes)
    : kind_(rowBytes >= kLeastStreamedRowBytes && rows * rowBytes >= kLeastStreamedBytes ? Store::kStreaming
                                                                                         : Store::kCached) {}

OutputStores::~OutputStores() {
  if (kind_ == Store::kStreaming) orderStreamed();
}

void copyBytes(std::byte* to, const std::byte* from, size_t bytes, Store store) {
  if (bytes == 0) return;  // and then the pointers may be null
  if (store == Store::kStreaming) {
    streamBytes(to, from, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
}

void copyStrided(std::byte* to, int64_t toStride, const std::byte* from, int64_t fromStride, int64_t count,
                 int elementBytes) {
  if (toStride == 1 && fromStride == 1) return copyBytes(to, from, count * elementBytes, Store::kCached);
  switch (elementBytes) {
    case 1: return copyElements<1>(to, toStride, from, fromStride, count);
    case 2: return copyElements<2>(to, toStride, from, fromStride, count);
    default: return copyElements<4>(to, toStride, from, fromStride, count);
  }
}

const RowKernels& portableKernels(ncclDataType_t type) { return kernelsOf<ElementLoops>(type); }

const RowKernels& rowKernels(ncclDataType_t type) {
  const RowKernels* vectorised = avx2Kernels(type);
  return vectorised != nullptr ? *vectorised : portableKernels(type);
}

}  // namespace epccl::cpu
