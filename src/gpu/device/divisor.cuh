// Division by a run-time constant in three instructions. A plain one takes some twenty, and a decode step
// is mostly single warps running dependent instructions.
#pragma once

#include <bit>
#include <cstdint>

#include "protocol/portable.h"

namespace epccl::gpu {

// For dividends below 2^31.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value)
      : value_(value),
        shift_(std::bit_width(value - 1)),
        multiplier_(static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1)) {}

  EPCCL_HD uint32_t value() const { return value_; }

  EPCCL_HD friend uint32_t operator/(uint32_t dividend, const Divisor& divisor) {
    return (static_cast<uint32_t>(uint64_t{dividend} * divisor.multiplier_ >> 32) + dividend) >>
           divisor.shift_;
  }
  EPCCL_HD friend uint32_t operator%(uint32_t dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace epccl::gpu
