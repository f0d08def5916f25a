#pragma once

#include <optional>

#include "base/deadline.h"
#include "health/gossip.h"
#include "health/remote_liveness.h"
#include "health/workspace_reader.h"
#include "status/rejected_calls.h"

namespace epccl::health {

// Gives a rank whose call was rejected EPCCL_RETRY_TIMEOUT to make it again, from when a peer is seen waiting
// in that call. If all ranks have had it rejected, the peer is in its next. For one thread.
class RetryTimer {
 public:
  // `initial` is the rank's state before its first call. The other arguments must outlive the timer, and
  // `remote` is null on one node.
  RetryTimer(WorkspaceReader& reader, const RemoteLiveness* remote, Gossip& gossip,
             status::RejectedCalls& rejectedCalls, const RankState& initial);

  // Once the time has run out, the error with which the rank is to abort.
  std::optional<Error> check();

 private:
  struct AwaitedRetry {
    uint64_t rejection;
    uint64_t started;                  // as in RankState, once the calls before the rejected one had run
    std::optional<Deadline> deadline;  // from when a peer was seen in the call
  };

  bool isPeerWaitingIn(uint32_t step);

  WorkspaceReader& reader_;
  const RemoteLiveness* remote_;
  Gossip& gossip_;
  status::RejectedCalls& rejectedCalls_;
  double seconds_;
  uint64_t firstLaunch_;  // as in RankState
  std::optional<AwaitedRetry> awaited_;
};

}  // namespace epccl::health
