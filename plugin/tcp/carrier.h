#pragma once

#include "plugin/interface/carrier.h"
#include "plugin/interface/team.h"

namespace epccl::plugin::tcp {

// On the wire. The bytes of a put follow it, padded to a multiple of its size, so that no frame wraps
// around in a ring. A get is answered by puts and a kGot.
struct OneSidedFrame {
  enum Kind : uint32_t { kPut = 0x74757031, kGet = 0x74656731, kGot = 0x746f6731, kAdd = 0x64646131 };

  Kind kind;
  uint32_t key;
  uint64_t address;
  uint64_t amount;
  uint64_t replyAddress;
  uint64_t replyKey;
  std::array<uint64_t, 3> unused;
};

// Collective.
std::unique_ptr<Carrier> makeCarrier(Team& team);

}  // namespace epccl::plugin::tcp
