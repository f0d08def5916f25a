// The row kernels in plain C++, written so that a compiler can vectorise them for any instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "cpu/simd/formats.h"
#include "cpu/simd/row_kernels.h"
#include "protocol/formats.h"

namespace epccl::cpu {

template <class Format>
struct ElementLoops {
  using Bits = typename Format::Bits;
  static constexpr size_t kBlock = 64;  // elements

  static Bits bitsAt(const std::byte* values, size_t index) {
    Bits bits;
    std::memcpy(&bits, values + index * sizeof bits, sizeof bits);
    return bits;
  }
  static float at(const std::byte* values, size_t index) { return Format::widen(bitsAt(values, index)); }

  // Elements `first` up to `end`. With terms of FP8, `first` is a multiple of kBlock.
  static void sumRange(std::byte* out, const Sum& sum, size_t first, size_t end) {
    for (; first < end; first += kBlock) {
      const size_t count = std::min(kBlock, end - first);
      float totals[kBlock];
      std::fill_n(totals, count, sum.start);
      for (const Term term : sum.terms) {
        if (term.scales != nullptr) {
          const float scale = term.scales[first / quantFormat(epcclQuantizeFp8Per128).groupElements];
          for (size_t i = 0; i < count; ++i)
            totals[i] =
                std::fma(scale, Fp8::widen(std::to_integer<uint32_t>(term.data[first + i])), totals[i]);
        } else if (term.weight == 1.0F) {  // spares a library call where the CPU has no fused multiply-add
          for (size_t i = 0; i < count; ++i) totals[i] += at(term.data, first + i);
        } else {
          for (size_t i = 0; i < count; ++i)
            totals[i] = std::fma(term.weight, at(term.data, first + i), totals[i]);
        }
      }
      for (size_t i = 0; i < count; ++i) {
        const Bits bits = Format::narrow(totals[i]);
        std::memcpy(out + (first + i) * sizeof bits, &bits, sizeof bits);
      }
    }
  }

  static void sum(std::byte* out, const Sum& sum, size_t bytes, Store /*store*/) {
    sumRange(out, sum, 0, bytes / sizeof(Bits));
  }

  static void sumWithFp8(std::byte* out, const Sum& sum, size_t bytes) {
    sumRange(out, sum, 0, bytes / sizeof(Bits));
  }

  // The order of additions is spelt out, so it is the same for every vector width.
  static float dot(const std::byte* a, const std::byte* b, size_t bytes) {
    const size_t count = bytes / sizeof(Bits);
    float totals[kBlock] = {};
    size_t first = 0;
    for (; first + kBlock <= count; first += kBlock) {
      for (size_t i = 0; i < kBlock; ++i) totals[i] += at(a, first + i) * at(b, first + i);
    }
    for (size_t i = 0; first + i < count; ++i) totals[i] += at(a, first + i) * at(b, first + i);
    return std::accumulate(totals, totals + kBlock, 0.0F);
  }

  // Magnitudes compare as their bits do.
  static float largestMagnitude(const std::byte* values, size_t count) {
    using Signed = std::make_signed_t<Bits>;
    constexpr auto kMagnitude = static_cast<Bits>(static_cast<Bits>(-1) >> 1);
    Signed largest = 0;
    for (size_t i = 0; i < count; ++i) {
      const auto magnitude = static_cast<Signed>(bitsAt(values, i) & kMagnitude);
      const auto isNumber = static_cast<Signed>(magnitude > static_cast<Signed>(Format::kInfinity) ? 0 : -1);
      const auto candidate = static_cast<Signed>(magnitude & isNumber);
      largest = candidate > largest ? candidate : largest;
    }
    return Format::widen(largest);
  }

  static void toFp8(std::byte* out, const std::byte* values, size_t count, float multiplier) {
    for (size_t i = 0; i < count; ++i) out[i] = std::byte{Fp8::narrow(at(values, i) * multiplier)};
  }

  static void toNvfp4(std::byte* out, std::byte* scales, const std::byte* values, size_t count,
                      const Nvfp4Scaler& scaler) {
    constexpr size_t kGroup = quantFormat(epcclQuantizeNvfp4).groupElements;
    const auto convert = [&](size_t first, size_t size) {
      float group[kGroup] = {};
      for (size_t i = 0; i < size; ++i) group[i] = at(values, first + i);
      uint32_t largest = 0;  // a NaN's bits are above all others
      for (const float value : group)
        largest = std::max(largest, std::bit_cast<uint32_t>(value) & ~kFloatSign);
      const ByteScale scale = scaler.scaleOf<Fp8>(std::bit_cast<float>(largest));
      scales[first / kGroup] = static_cast<std::byte>(scale.code);
      uint8_t codes[kGroup];
      for (size_t i = 0; i < kGroup; ++i)
        codes[i] = scale.zeroes ? 0 : Fp4::narrow(group[i] * scale.multiplier);
      for (size_t i = 0; i < ceilDiv<size_t>(size, 2); ++i)
        out[first / 2 + i] = static_cast<std::byte>(codes[2 * i] | codes[2 * i + 1] << 4);
    };
    const size_t whole = count / kGroup * kGroup;
    for (size_t first = 0; first < whole; first += kGroup) convert(first, kGroup);
    if (whole != count) convert(whole, count - whole);
  }
};

// The table of Loops<format of `type`>.
template <template <class> class Loops>
const RowKernels& kernelsOf(ncclDataType_t type) {
  const auto table = []<class Format>(Format) -> const RowKernels& {
    using Chosen = Loops<Format>;
    static constexpr RowKernels kTable{Chosen::sum,   Chosen::dot,     Chosen::largestMagnitude,
                                       Chosen::toFp8, Chosen::toNvfp4, Chosen::sumWithFp8};
    return kTable;
  };
  if (type == ncclBfloat16) return table(Bfloat16{});
  return type == ncclFloat16 ? table(Float16{}) : table(Float32{});
}

}  // namespace epccl::cpu
