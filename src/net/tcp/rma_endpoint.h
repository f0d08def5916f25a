#pragma once

#include "net/interface/rma_endpoint.h"

namespace epccl::net::tcp {

// On the wire, each is followed by its bytes. A put's tag follows it in a frame of its own, so that a put
// which is under way when its connection is closed can end without being vouched for.
struct Frame {
  enum Kind : uint32_t { kPut = 0x70757421, kTag = 0x74616721, kControl = 0x6e6f7465, kClose = 0x6c617374 };

  Kind kind;
  uint32_t bytes;
  uint64_t value;  // A put's offset, or its tag.
};

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, RmaConfig config);

}  // namespace epccl::net::tcp
