// Vectors as numbers, and their sums.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <nccl.h>

#include "gpu/device/vectors.cuh"

namespace epccl::gpu {

template <class To, class From>
__device__ __forceinline__ To sameBits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

// A vector of kType, widened to float.
template <ncclDataType_t kType>
struct Floats {
  static constexpr int kPerWord = kType == ncclFloat32 ? 1 : 2;
  static constexpr int kCount = 4 * kPerWord;
  float values[kCount];

  __device__ static Floats unpack(uint4 vector) {
    const uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
    Floats floats;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kType == ncclFloat32) {
        floats.values[i] = __uint_as_float(words[i]);
      } else if constexpr (kType == ncclBfloat16) {
        floats.values[2 * i] = __uint_as_float(words[i] << 16);
        floats.values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000U);
      } else {
        const float2 pair = __half22float2(sameBits<__half2>(words[i]));
        floats.values[2 * i] = pair.x;
        floats.values[2 * i + 1] = pair.y;
      }
    }
    return floats;
  }

  __device__ uint4 pack() const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kType == ncclFloat32) {
        words[i] = __float_as_uint(values[i]);
      } else if constexpr (kType == ncclBfloat16) {
        words[i] = sameBits<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
      } else {
        words[i] = sameBits<uint32_t>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      }
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
  }
};

// Calls `use` with a Floats of the given type, as a tag.
template <class Use>
__device__ __forceinline__ void withFloats(ncclDataType_t type, Use use) {
  if (type == ncclBfloat16) {
    use(Floats<ncclBfloat16>{});
  } else if (type == ncclFloat16) {
    use(Floats<ncclFloat16>{});
  } else {
    use(Floats<ncclFloat32>{});
  }
}

// The same where the type is BF16 or FP16.
template <class Use>
__device__ __forceinline__ void withHalves(ncclDataType_t type, Use use) {
  type == ncclBfloat16 ? use(Floats<ncclBfloat16>{}) : use(Floats<ncclFloat16>{});
}

// The sum of a thread's kVectors vectors of each row. Every combine adds with this, so all round alike.
template <class Row, int kVectors>
class Accumulator {
 public:
  __device__ __forceinline__ Accumulator() { clear(); }

  __device__ __forceinline__ void clear(float zero = -0.0F) {
#pragma unroll
    for (int i = 0; i < kVectors * Row::kCount; ++i) sums_[i / Row::kCount].values[i % Row::kCount] = zero;
  }

  __device__ __forceinline__ void add(float weight, const uint4 (&vectors)[kVectors]) {
#pragma unroll
    for (int index = 0; index < kVectors; ++index) add(index, weight, Row::unpack(vectors[index]));
  }
  __device__ __forceinline__ void add(int index, float weight, const Row& term) {
    float* sum = sums_[index].values;
#pragma unroll
    for (int i = 0; i < Row::kCount; ++i) sum[i] = __fmaf_rn(weight, term.values[i], sum[i]);
  }

  __device__ __forceinline__ uint4 rounded(int index) const { return sums_[index].pack(); }

 private:
  Row sums_[kVectors];
};

}  // namespace epccl::gpu
