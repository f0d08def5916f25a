#pragma once

#include <condition_variable>
#include <future>
#include <map>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "health/liveness.h"
#include "health/remote_liveness.h"
#include "health/workspace_reader.h"
#include "status/status.h"

namespace epccl::health {

// A thread that fails this rank soon after a peer has gone that it still needs, or with masking masks the
// peer. A peer's signals and rings outlive it, so the calls that it finished can still be finished here: only
// a later call needs it. It also releases peers that wait in vain for this rank, which has failed or rejected
// a call.
class Watchdog {
 public:
  // Locks this rank's liveness entry. The arguments must outlive the watchdog. `proxy` is null on one node.
  Watchdog(std::unique_ptr<Memory> livenessTable, int rank, Engine& engine, const WorkspaceMap& map,
           std::span<std::byte* const> workspaces, status::Status& status, proxy::Proxy* proxy);
  ~Watchdog();  // announces that the rank was destroyed

  void start();                     // once all ranks have a watchdog
  void abort(const Error& reason);  // from any thread

 private:
  struct Departure {
    PeerState state;
    bool hadFailed;
    uint64_t finished;  // as in RankState: the launches in which it has done all its part
    std::string message;
  };

  struct AwaitedRetry {
    uint64_t rejection;
    uint64_t started;                  // as in RankState, once the calls before the rejected one had run
    std::optional<Deadline> deadline;  // from when a peer was seen in the call
  };

  // From any thread; only the first counts, unless that was kFailed. The reason is this rank's final error.
  void announce(PeerState state, bool withReason = false) noexcept;
  void run(std::promise<void> locked);
  static Departure describeDeparture(int peer, PeerState state, const RankState& progress,
                                     const std::string& reason);
  void lookAround();
  void noteDepartures();
  void noteRemoteDepartures();
  void inspectDepartures();
  void inspectRejection();
  void end(const std::string& message, const RankState& own);

  LivenessTable liveness_;
  std::optional<RemoteLiveness> remoteLiveness_;
  int rank_;
  Engine& engine_;
  const WorkspaceMap& map_;
  std::span<std::byte* const> workspaces_;
  status::Status& status_;

  // The thread's own.
  WorkspaceReader reader_;
  std::vector<PeerState> peerStates_;         // [R], at the last look
  std::map<int, Departure> departures_;       // by rank, until it is masked
  std::vector<RemoteLiveness::Loss> losses_;  // until they are known to matter
  uint64_t busyAfter_ = 0;                    // RankState::finished at the last look
  int busyLooks_ = 0;                         // that have found the same call running
  const double retrySeconds_;
  const uint64_t firstLaunch_;  // as in RankState
  std::optional<AwaitedRetry> awaitedRetry_;

  std::atomic<bool> aborting_ = false;
  std::mutex announcing_;
  PeerState announced_ = PeerState::kPresent;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool started_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace epccl::health
