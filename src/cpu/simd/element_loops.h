// The row kernels in plain C++, written so that a compiler can vectorise them for any instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "cpu/simd/formats.h"
#include "cpu/simd/row_kernels.h"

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

  // Elements `first` up to `end`.
  static void sumRange(std::byte* out, const Sum& sum, size_t first, size_t end) {
    for (; first < end; first += kBlock) {
      const size_t count = std::min(kBlock, end - first);
      float totals[kBlock];
      std::fill_n(totals, count, sum.start);
      for (const Term term : sum.terms) {
        if (term.weight == 1.0F) {  // spares a library call where the CPU has no fused multiply-add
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
};

// The table of Loops<format of `type`>.
template <template <class> class Loops>
const RowKernels& kernelsOf(ncclDataType_t type) {
  const auto table = []<class Format>(Format) -> const RowKernels& {
    using Chosen = Loops<Format>;
    static constexpr RowKernels kTable{Chosen::sum, Chosen::dot, Chosen::largestMagnitude, Chosen::toFp8};
    return kTable;
  };
  if (type == ncclBfloat16) return table(Bfloat16{});
  return type == ncclFloat16 ? table(Float16{}) : table(Float32{});
}

}  // namespace epccl::cpu
