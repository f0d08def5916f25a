// The control word: all that a rank writes into a peer's memory, outside its inbox.
#pragma once

#include <cstdint>

#include "epccl.h"
#include "protocol/portable.h"

#ifndef EPCCL_LINK_DELAY_NS
#define EPCCL_LINK_DELAY_NS 0
#endif

namespace epccl {

// Non-zero only in the benchmark build that imitates a link's latency on one GPU.
inline constexpr uint32_t kLinkDelayNs = EPCCL_LINK_DELAY_NS;

// Step n uses bank n % kBanks. A rank starts step n only after finishing n - 2, for which it read every
// peer's header of n - 2, which each sent only after finishing n - 4. So a bank is idle when its turn
// comes, and no call begins or ends by waiting for credits.
inline constexpr uint32_t kBanks = 2 * EPCCL_SPLIT_DEPTH;

// A 32-bit value under the number of the step that wrote it. It is written and read whole, so it needs
// no fence of its own, is never reset, and cannot be mistaken for another call's.
// With a link delay, the padding holds the time at which it is due (gpu/channel/wire.cuh).
struct alignas(kLinkDelayNs != 0 ? 16 : 8) Signal {
  uint64_t word;
};

EPCCL_HD constexpr uint64_t signalWord(uint32_t step, uint32_t value) { return uint64_t{step} << 32 | value; }
EPCCL_HD constexpr uint32_t stepOf(uint64_t word) { return static_cast<uint32_t>(word >> 32); }
EPCCL_HD constexpr uint32_t valueOf(uint64_t word) { return static_cast<uint32_t>(word); }

// Steps wrap, so a word left alone for 2^32 steps would match again. Each step therefore inspects
// kScrubbedPerStep of its rank's signals in turn, and swaps an ancient one for a recently expired one.
inline constexpr uint32_t kScrubbedPerStep = 32;
EPCCL_HD constexpr uint64_t expiredWord(uint32_t step) { return signalWord(step - 16, 0); }
EPCCL_HD constexpr bool isAncient(uint64_t word, uint32_t step) {
  return static_cast<int32_t>(step - stepOf(word)) > (1 << 30);
}

// A ready signal says in which cell of a ring a pair's item lies. The item's low bits tell apart the items
// that share a mailbox entry.
inline constexpr uint32_t kCellBits = 12;
EPCCL_HD constexpr uint32_t readyValue(uint32_t item, uint32_t cell) { return item << kCellBits | cell; }
EPCCL_HD constexpr uint32_t cellOf(uint64_t ready) { return valueOf(ready) & ((1U << kCellBits) - 1); }
EPCCL_HD constexpr bool isReady(uint64_t word, uint32_t step, uint32_t item) {
  return word >> kCellBits == signalWord(step, readyValue(item, 0)) >> kCellBits;
}

// A credit holds the latest item that was read through its mailbox entry.
EPCCL_HD constexpr bool isCredited(uint64_t word, uint32_t step, uint32_t item) {
  return stepOf(word) == step && valueOf(word) >= item;
}

}  // namespace epccl
