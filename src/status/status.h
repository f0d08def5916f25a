#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "base/deadline.h"
#include "base/error.h"
#include "protocol/fault.h"
#include "status/rejected_calls.h"

namespace epccl::status {

// How long a rank waits and whether it has failed: the host's side of the StatusBlock. Safe on any thread.
class Status {
 public:
  Status(int rank, double timeoutSeconds) : rank_(rank), timeoutSeconds_(timeoutSeconds) {}

  // Once, before other threads use this. The block must stay valid from then on.
  void attach(StatusBlock* block);

  void setTimeout(double seconds);
  // For the host's waits while ranks set themselves up anew, which takes longer than a call.
  void setLeastTimeout(double seconds) { leastSeconds_ = seconds; }
  [[nodiscard]] double timeoutSeconds() const { return std::max<double>(timeoutSeconds_, leastSeconds_); }
  // With masking a call outlasts the time-out. A wait that no eviction ends fails after this much longer: a
  // chain of ranks may each use theirs.
  void setMasking(bool masking) { masking_ = masking; }  // before other threads use this
  [[nodiscard]] double overtimeSeconds() const { return masking_ ? std::max(3 * timeoutSeconds(), 2.0) : 0; }
  // These also expire at end().
  [[nodiscard]] Deadline deadline() const { return deadlineAfter(timeoutSeconds()); }
  [[nodiscard]] Deadline deadlineAfter(double seconds) const { return Deadline::after(seconds, &ended_); }

  // Ends all waits, on host and engine, and fails later calls. The first reason stays.
  void end(const Error& reason);
  // Forgets that, once nothing runs that could fail the rank again.
  void revive();
  // A time-out that names another rank or the proxy will name the first of these, which has held that up.
  void blame(std::vector<int> culprits);

  void setSuspended(bool suspended) { suspended_ = suspended; }
  [[nodiscard]] bool isSuspended() const { return suspended_; }

  [[nodiscard]] bool failed() const;
  [[nodiscard]] std::optional<Error> finalError() const;
  void check() const {
    if (failed()) throw Error(*finalError());
    if (suspended_) fail(ncclInvalidUsage, "the communicator is suspended; call epcclCommResume first");
  }

  // Gives each recoverable fault once.
  std::optional<Error> takeRecoverable();
  void report(const Error& recoverable);  // one that the host has found
  // For engines whose calls are synchronous: throws what the call just made has found.
  void checkFinishedCall();

  // A peer that has gone is no failure yet, but no collective can end without it.
  // The first stays, since it may be why the others went.
  void noteDeparture(int peer) {
    int none = -1;
    departed_.compare_exchange_strong(none, peer);
  }
  void forgetDepartures() { departed_ = -1; }
  [[nodiscard]] std::optional<int> departedPeer() const;

  [[nodiscard]] StatusBlock& block() const { return *block_; }  // once attached
  RejectedCalls& rejectedCalls() { return rejectedCalls_; }

 private:
  std::optional<Error> takeFromBlock();
  [[nodiscard]] Error describeFinal() const;
  [[nodiscard]] LateCounter lateCounter() const;

  int rank_;
  bool masking_ = false;
  StatusBlock* block_ = nullptr;
  std::atomic<double> timeoutSeconds_;
  std::atomic<double> leastSeconds_ = 0;
  std::atomic<bool> ended_ = false;
  std::atomic<bool> suspended_ = false;
  std::atomic<int> departed_ = -1;
  RejectedCalls rejectedCalls_;

  mutable std::mutex mutex_;
  std::optional<Error> reason_;
  std::vector<int> culprits_;
  std::optional<Error> recoverable_;  // taken from the block, but not yet given by takeRecoverable
};

}  // namespace epccl::status
