// What the plugin keeps in the handle that NCCL carries from a listener to a sender.
#pragma once

#include <cstring>

#include "base/error.h"
#include "plugin/abi.h"
#include "plugin/interface/handshake.h"

namespace epccl::plugin {

struct Handle {
  uint64_t magic = Hello::kMagic;
  ListenHandle listenHandle;
  uint32_t unused = 0;
  uint64_t attempt = 0;  // NCCL retries with the same buffer, so the sender notes its connector here.
};
static_assert(sizeof(Handle) <= abi::kHandleBytes);

inline Handle readHandle(const void* handle) {
  Handle contents;
  std::memcpy(static_cast<void*>(&contents), handle, sizeof contents);
  if (contents.magic != Hello::kMagic || !contents.listenHandle.address.valid()) {
    fail(ncclInvalidUsage,
         "the peer's handle is not epccl's; set NCCL_NET_PLUGIN=epccl and NCCL_NET=epccl on every rank");
  }
  return contents;
}

}  // namespace epccl::plugin
