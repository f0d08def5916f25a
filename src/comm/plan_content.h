#pragma once

#include <cstdint>

#include "protocol/calls.h"

namespace epccl::comm {

// What a plan's calls so far have left in its memory, or will have once they have run, as far as the host can
// tell. A captured call may be replayed at any time, so what one provides counts for good. Engines check
// again.
class PlanContent {
 public:
  [[nodiscard]] bool isRouted() const { return latest_.routed || captured_.routed; }
  [[nodiscard]] bool isDispatched() const { return latest_.dispatched || captured_.dispatched; }
  [[nodiscard]] bool isWeighted() const { return latest_.weighted || captured_.weighted; }
  // That the routing is known to have.
  [[nodiscard]] int64_t leastTokens() const { return captured_.routed ? 0 : leastTokens_; }
  // Whether the latest dispatch had room for rows.
  [[nodiscard]] bool holdsRows() const { return holdsRows_; }
  // An earlier graph may be replayed in between, and then there are rows although the latest dispatch had
  // none.
  [[nodiscard]] bool mayHoldRows() const { return holdsRows_ || captured_.dispatched; }

  void note(const DispatchCall& call, bool captured) {
    const bool routes = (call.in.flags & EPCCL_REUSE_ROUTING) == 0;
    const bool dispatches = call.common.operation() == Operation::kDispatch;
    if (routes && !captured) {
      latest_ = {};
      leastTokens_ = call.in.deviceTokens != nullptr ? 0 : call.in.tokens;
    }
    Provided& provided = captured ? captured_ : latest_;
    provided.routed |= routes;
    provided.dispatched |= dispatches;
    provided.weighted |= (call.in.flags & EPCCL_WEIGHTED) != 0;
    if (dispatches) holdsRows_ = call.out.capacity > 0;
  }

  void note(const CombineCall& call) {
    if ((call.in.flags & EPCCL_TOKEN_WEIGHTS) != 0) latest_.weighted = false;
  }

 private:
  struct Provided {
    bool routed = false;
    bool dispatched = false;
    bool weighted = false;
  };

  Provided latest_;
  Provided captured_;
  int64_t leastTokens_ = 0;
  bool holdsRows_ = false;
};

}  // namespace epccl::comm
