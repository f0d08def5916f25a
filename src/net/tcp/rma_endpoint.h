#pragma once

#include "net/interface/rma_endpoint.h"

namespace epccl::net::tcp {

// On the wire, each is followed by its bytes.
struct Frame {
  enum Kind : uint32_t { kPut = 0x70757421, kControl = 0x6e6f7465, kClose = 0x6c617374 };

  Kind kind;
  uint32_t bytes;
  uint64_t offset;  // Of a put.
};

std::unique_ptr<RmaEndpoint> makeRmaEndpoint(std::shared_ptr<Device> device, RmaConfig config);

}  // namespace epccl::net::tcp
