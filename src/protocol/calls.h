// Checked calls, as plain values that either engine runs and a kernel takes as its argument.
#pragma once

#include <cstddef>
#include <cstdint>

#include "epccl.h"
#include "protocol/header.h"
#include "protocol/plan.h"
#include "protocol/signal.h"
#include "protocol/tiling.h"

namespace epccl {

// The first half of a split call sends its header and stages the items that need no credit, which are
// those numbered below the ring's depth. The second half does everything else. A first half
// that pushes sends all its rows instead.
enum class Half : uint32_t { kWhole, kFirst, kSecond };

struct CallCommon {
  uint32_t fields[kHostFields];  // the header's
  Half half;
  int32_t sms;  // 0: the default
  Tiling tiling;
  int64_t* waitNanoseconds;
  int32_t* incomplete;

  EPCCL_HD Operation operation() const { return static_cast<Operation>(fields[kFieldOperation]); }
  EPCCL_HD Operation named() const { return namedOperation(fields[kFieldOperation], fields[kFieldFlags]); }
};

// Counts for the host, each word a signalWord() under the ticket of the call that it answers.
enum HostCountsWord : int { kCountsDemandLow, kCountsDemandHigh, kCountsTokens, kCountsExperts /* [L] */ };

// In DispatchCall::in.flags, with reused routing, weights and no rows: only the plan's weights change.
inline constexpr unsigned kWeightsOnly = 1U << 31;

// How peers reach a byte of epcclMemAlloc memory. The owner works out each one's address and sends it, so a
// peer needs no table to read or write there.
struct RegisteredPointer {
  const uint64_t* peerAddresses = nullptr;  // [R] of the block, in the engine's memory
  uint64_t offset = 0;

  EPCCL_HD bool exists() const { return peerAddresses != nullptr; }
  EPCCL_HD uint64_t addressFor(int peer) const { return peerAddresses[peer] + offset; }
};

// Also epcclRoute, which moves no rows and leaves the plan undispatched.
struct DispatchCall {
  CallCommon common;
  PlanView plan;
  epcclDispatchIn_t in;    // scaleStrides resolved
  epcclDispatchOut_t out;  // weights null unless weighted; weightGrads null unless they are to be computed
  int64_t inRowBytes;
  int64_t outRowBytes;
  int64_t scaleCount;  // as delivered, whether copied or made by quantising
  int32_t scaleBytes;
  bool storesScaleWords;  // smaller scales may go to the output as whole words (protocol/scale_layout.h)
  uint32_t countsTicket;
  uint64_t* hostCounts;  // null unless asked for
  // The output's, if the whole of each lies in epcclMemAlloc memory.
  RegisteredPointer registeredRows;
  RegisteredPointer registeredScales;

  // Whether every row that is written, or read beside those, is whole vectors of 16 bytes.
  EPCCL_HD bool hasAlignedOutput() const {
    const auto experts = reinterpret_cast<uint64_t>(out.weightGrads != nullptr ? out.expertRows : nullptr);
    return (reinterpret_cast<uint64_t>(out.rows) | experts | outRowBytes) % 16 == 0;
  }
};

struct CombineCall {
  CallCommon common;
  PlanView plan;
  epcclCombineIn_t in;    // EPCCL_TOKEN_WEIGHTS only on the GPU, and not through relays
  epcclCombineOut_t out;  // weightGrads null without its flag
  int64_t rowBytes;
  // The rows could be read where they lie: rank-major, aligned to 16 bytes, and with no weights, gradients,
  // quantising or counters.
  bool readableInPlace;
  RegisteredPointer registeredRows;  // if they lie in epcclMemAlloc memory

  EPCCL_HD bool peersReadInPlace() const { return readableInPlace && registeredRows.exists(); }

  // With counters, `sms` is what the rows' writer leaves free. A second half should follow that writer, and
  // so may have the usual budget.
  void widenForSecondHalf(int32_t defaultSms) { in.sms = common.sms = max(common.sms, defaultSms); }
};

struct AllToAllCall {
  CallCommon common;
  const std::byte* send;
  const int64_t* sendCounts;
  int64_t sendCapacity;
  std::byte* recv;
  int64_t* recvCounts;
  int64_t recvCapacity;
  int32_t elementBytes;
};

}  // namespace epccl
