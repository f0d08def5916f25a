// What proxies say to each other. Records travel as puts into the peer's inbound ring, between control
// messages. All may arrive in any order.
#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "protocol/header.h"
#include "protocol/topology.h"

namespace epccl::proxy {

// How a step's items lie in the link rings.
struct RingShape {
  NetPath path;
  uint32_t fromRelays;
  uint32_t recordBytes;
  uint32_t depth;
};

// It starts a step between two ranks. The sender's header and counts for each member of
// the receiver's group follow it, if the receiver is the sender's `via`.
struct StepStart {
  RingShape shape;
  uint32_t items;  // that the sender will put
  uint32_t boxes;
  uint32_t counts;  // in each box

  [[nodiscard]] uint64_t boxWords() const { return uint64_t{kHeaderFields} + counts; }
};

struct ControlMessage {
  enum Kind : uint32_t {
    kStart = 1,
    kCredit  // so many more of the receiver's items have been read
  };

  Kind kind;
  uint32_t step;
  uint32_t count = 0;
  StepStart start{};
  std::string_view boxes;  // 32-bit words

  [[nodiscard]] uint32_t boxWord(size_t index) const;
};

// A put's tag: it holds a run of consecutive items. The receiver knows which steps and items can be under
// way, and so tells them by their low bits.
struct RunTag {
  static constexpr uint32_t kSteps = 1U << 7;
  static constexpr uint32_t kFirsts = 1U << 13;

  static uint32_t of(uint32_t step, uint32_t first, uint32_t items) {
    return std::bit_cast<uint32_t>(RunTag{step % kSteps, first % kFirsts, items % (1U << 12)});
  }

  uint32_t step : 7;
  uint32_t first : 13;
  uint32_t items : 12;
};

// Replaces the content of `bytes`.
void writeControl(const ControlMessage& message, std::string& bytes);

// Throws unless the control message is well formed. Whether it fits the step is for the caller to check.
ControlMessage parseControl(std::string_view bytes);

}  // namespace epccl::proxy
