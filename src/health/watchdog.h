#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <span>
#include <thread>

#include "health/departure_policy.h"
#include "health/failure_detector.h"
#include "health/gossip.h"
#include "health/liveness.h"
#include "health/remote_liveness.h"
#include "health/retry_timer.h"
#include "health/workspace_reader.h"
#include "status/status.h"

namespace epccl::health {

// The thread that watches over a rank. It tells the peers when this rank has failed or gone, which releases
// those that wait for it, and ten times a second it runs the failure detector, the policy for the departures
// found, and the retry timer. It carries out what the gossip decides. It lasts as long as the workspaces.
class Watchdog {
 public:
  // Enters this rank in `liveness`. Those not in `members` are masked already. The arguments must outlive the
  // watchdog. `proxy` is null on one node.
  Watchdog(std::unique_ptr<Liveness> liveness, int rank, const RankSet& members, Engine& engine,
           const WorkspaceMap& map, std::span<std::byte* const> workspaces, status::Status& status,
           Gossip& gossip, proxy::Proxy* proxy);
  ~Watchdog();  // announces that the rank was destroyed, unless it is retired

  void start();                     // once all ranks have a watchdog
  void retire();                    // before ranks give up their workspaces together, which is no departure
  void abort(const Error& reason);  // from any thread

  // While no call runs.
  RankSet masked();
  void enforceNow();  // masks all that are out

 private:
  // From any thread; only the first counts, unless that was kFailed. The reason is this rank's final error.
  void announce(PeerState state, bool withReason = false) noexcept;
  void run(std::promise<void> locked);
  void lookAround();
  void enforce();

  std::unique_ptr<Liveness> liveness_;
  std::unique_ptr<RemoteLiveness> remoteLiveness_;  // null on one node
  int rank_;
  Engine& engine_;
  std::byte* workspace_;
  status::Status& status_;
  Gossip& gossip_;

  // Under mutex_.
  WorkspaceReader reader_;
  FailureDetector detector_;
  DeparturePolicy policy_;
  RetryTimer retryTimer_;
  RankSet enforced_;

  std::atomic<bool> aborting_ = false;
  std::atomic<bool> hasNews_ = false;
  std::mutex announcing_;
  PeerState announced_ = PeerState::kPresent;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool started_ = false;
  bool retired_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace epccl::health
