#pragma once

#include "net/verbs/queue_pair.h"

namespace epccl::net::verbs {

// Where flushes read to. A read through the NIC cannot pass the NIC's earlier writes to the same GPU, so its
// completion makes them safe to read there. It must outlive the pairs that it is used on.
class FlushSink {
 public:
  explicit FlushSink(const Adapter& adapter)
      : page_(std::make_unique<Page>()),
        region_(adapter.pin({page_.get(), sizeof(Page)}, IBV_ACCESS_LOCAL_WRITE)) {}

  // `loop` is connected to itself; `unfinished` is as in QueuePair::Request.
  void postRead(QueuePair& loop, uint64_t address, uint32_t remoteKey, uint32_t* unfinished) const {
    loop.post({.opcode = IBV_WR_RDMA_READ,
               .local = {reinterpret_cast<uintptr_t>(page_.get()), 1, region_->lkey},
               .remoteAddress = address,
               .remoteKey = remoteKey,
               .signal = true,
               .unfinished = unfinished});
  }

 private:
  struct alignas(4096) Page {  // Fork protection works on pages.
    char byte;
  };

  std::unique_ptr<Page> page_;
  Owned<ibv_mr> region_;
};

}  // namespace epccl::net::verbs
