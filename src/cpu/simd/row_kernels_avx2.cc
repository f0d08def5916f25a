// The row kernels for x86 CPUs with AVX2, FMA and F16C. Only marked functions may use those instructions:
// a compiler flag for the whole file would let them into inline functions that other files share.
#include "cpu/simd/row_kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#include "cpu/simd/element_loops.h"

#define EPCCL_AVX2 __attribute__((target("avx2,fma,f16c"), flatten))

namespace epccl::cpu {
namespace {

constexpr size_t kLanes = 8;
constexpr size_t kHalfLineBytes = 32;

EPCCL_AVX2 __m256i splat(uint32_t bits) { return _mm256_set1_epi32(static_cast<int>(bits)); }
EPCCL_AVX2 __m128i load16(const std::byte* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
EPCCL_AVX2 __m256i load32(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

// Streams in two halves, because malloc aligns to 16 bytes only.
EPCCL_AVX2 void store32(std::byte* to, __m256i bits, bool streams) {
  if (streams) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), _mm256_castsi256_si128(bits));
    _mm_stream_si128(reinterpret_cast<__m128i*>(to) + 1, _mm256_extracti128_si256(bits, 1));
  } else {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bits);
  }
}

// `widen` spreads 32 bytes over kVectors vectors in any order that `narrow` undoes; `inOrder` loads kLanes.
template <class Format>
struct Vectors;

template <>
struct Vectors<Float32> {
  static constexpr size_t kVectors = 1;
  EPCCL_AVX2 static __m256 inOrder(const std::byte* from) { return _mm256_castsi256_ps(load32(from)); }
  EPCCL_AVX2 static __m256 widen(const std::byte* from, size_t /*vector*/) { return inOrder(from); }
  EPCCL_AVX2 static __m256i narrow(const __m256* values) { return _mm256_castps_si256(values[0]); }
};

template <>
struct Vectors<Float16> {
  static constexpr size_t kVectors = 2;
  EPCCL_AVX2 static __m256 inOrder(const std::byte* from) { return _mm256_cvtph_ps(load16(from)); }
  EPCCL_AVX2 static __m256 widen(const std::byte* from, size_t vector) {
    return inOrder(from + vector * sizeof(__m128i));
  }
  EPCCL_AVX2 static __m256i narrow(const __m256* values) {
    return _mm256_set_m128i(_mm256_cvtps_ph(values[1], _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(values[0], _MM_FROUND_TO_NEAREST_INT));
  }
};

// Even elements in one vector and odd ones in the other, which needs no shuffles.
template <>
struct Vectors<Bfloat16> {
  static constexpr size_t kVectors = 2;
  EPCCL_AVX2 static __m256 inOrder(const std::byte* from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load16(from)), 16));
  }
  EPCCL_AVX2 static __m256 widen(const std::byte* from, size_t vector) {
    const __m256i pairs = load32(from);
    return _mm256_castsi256_ps(vector == 0 ? _mm256_slli_epi32(pairs, 16)
                                           : _mm256_and_si256(pairs, splat(0xffff0000)));
  }
  EPCCL_AVX2 static __m256i narrow(const __m256* values) {
    constexpr int kOddElements = 0xaa;
    return _mm256_blend_epi16(_mm256_srli_epi32(roundHighHalves(values[0]), 16), roundHighHalves(values[1]),
                              kOddElements);
  }
  EPCCL_AVX2 static __m256i roundHighHalves(__m256 values) {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), splat(1));
    const __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, splat(0x7fff)), odd);
    // All ones is a NaN too.
    return _mm256_or_si256(rounded, _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q)));
  }
};

// Fp8::narrow, a result in each 32-bit lane.
EPCCL_AVX2 __m256i narrowToFp8(__m256 values) {
  constexpr uint32_t kDroppedBits = kFloatMantissaBits - Fp8::kMantissaBits;
  const __m256i leastNormal = splat((kFloatBias + 1 - Fp8::kBias) << kFloatMantissaBits);
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i magnitude =
      _mm256_min_epu32(_mm256_and_si256(bits, splat(~kFloatSign)), splat(Fp8::kLargest));
  const __m256i exponent = _mm256_max_epu32(_mm256_and_si256(magnitude, splat(kFloatInfinity)), leastNormal);
  const __m256i magic = _mm256_add_epi32(exponent, splat(kDroppedBits << kFloatMantissaBits));
  const __m256i sum =
      _mm256_castps_si256(_mm256_add_ps(_mm256_castsi256_ps(magnitude), _mm256_castsi256_ps(magic)));
  const __m256i rounded = _mm256_add_epi32(
      _mm256_sub_epi32(sum, magic), _mm256_srli_epi32(_mm256_sub_epi32(exponent, leastNormal), kDroppedBits));
  const __m256i sign = _mm256_and_si256(_mm256_srli_epi32(bits, 24), splat(0x80));
  const __m256i isNan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  return _mm256_blendv_epi8(_mm256_or_si256(rounded, sign), splat(Fp8::kNan), isNan);
}

template <class Format>
struct Avx2Loops {
  using Portable = ElementLoops<Format>;
  using Convert = Vectors<Format>;
  static constexpr size_t kElementBytes = sizeof(typename Format::Bits);

  EPCCL_AVX2 static void sum(std::byte* out, const Sum& sum, size_t bytes, Store store) {
    constexpr size_t kHalfLines = 4;
    constexpr size_t kVectors = Convert::kVectors;
    const bool streams =
        store == Store::kStreaming && reinterpret_cast<uintptr_t>(out) % sizeof(__m128i) == 0;
    const std::span terms = sum.terms;
    const __m256 start = _mm256_set1_ps(sum.start);
    size_t done = 0;
    for (; done + kHalfLines * kHalfLineBytes <= bytes; done += kHalfLines * kHalfLineBytes) {
      __m256 totals[kHalfLines * kVectors];
      for (__m256& total : totals) total = start;
      for (const Term& term : terms) {
        const __m256 weight = _mm256_set1_ps(term.weight);
        for (size_t i = 0; i < kHalfLines * kVectors; ++i) {
          const __m256 values =
              Convert::widen(term.data + done + i / kVectors * kHalfLineBytes, i % kVectors);
          totals[i] = _mm256_fmadd_ps(weight, values, totals[i]);
        }
      }
      for (size_t i = 0; i < kHalfLines; ++i) {
        store32(out + done + i * kHalfLineBytes, Convert::narrow(totals + i * kVectors), streams);
      }
    }
    Portable::sumRange(out, sum, done / kElementBytes, bytes / kElementBytes);
  }

  // The compiler vectorises these four well enough.
  EPCCL_AVX2 static float dot(const std::byte* a, const std::byte* b, size_t bytes) {
    return Portable::dot(a, b, bytes);
  }
  EPCCL_AVX2 static float largestMagnitude(const std::byte* values, size_t count) {
    return Portable::largestMagnitude(values, count);
  }
  EPCCL_AVX2 static void toNvfp4(std::byte* out, std::byte* scales, const std::byte* values, size_t count,
                                 const Nvfp4Scaler& scaler) {
    Portable::toNvfp4(out, scales, values, count, scaler);
  }
  EPCCL_AVX2 static void sumWithFp8(std::byte* out, const Sum& sum, size_t bytes) {
    Portable::sumWithFp8(out, sum, bytes);
  }

  EPCCL_AVX2 static void toFp8(std::byte* out, const std::byte* values, size_t count, float multiplier) {
    constexpr size_t kVectors = kHalfLineBytes / kLanes;
    const __m256 factor = _mm256_set1_ps(multiplier);
    const __m256i unpacked = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // packing works within halves
    size_t done = 0;
    for (; done + kHalfLineBytes <= count; done += kHalfLineBytes) {
      __m256i codes[kVectors];
      for (size_t i = 0; i < kVectors; ++i) {
        codes[i] = narrowToFp8(
            _mm256_mul_ps(Convert::inOrder(values + (done + i * kLanes) * kElementBytes), factor));
      }
      const __m256i packed = _mm256_packus_epi16(_mm256_packus_epi32(codes[0], codes[1]),
                                                 _mm256_packus_epi32(codes[2], codes[3]));
      store32(out + done, _mm256_permutevar8x32_epi32(packed, unpacked), false);
    }
    Portable::toFp8(out + done, values + done * kElementBytes, count - done, multiplier);
  }
};

bool cpuRunsAvx2() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool convertsHalves = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return convertsHalves && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

}  // namespace

const RowKernels* avx2Kernels(ncclDataType_t type) {
  static const bool supported = cpuRunsAvx2();
  return supported ? &kernelsOf<Avx2Loops>(type) : nullptr;
}

}  // namespace epccl::cpu

#else

const epccl::cpu::RowKernels* epccl::cpu::avx2Kernels(ncclDataType_t /*type*/) { return nullptr; }

#endif
