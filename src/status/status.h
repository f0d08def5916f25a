#pragma once

#include <atomic>
#include <mutex>
#include <optional>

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
  [[nodiscard]] double timeoutSeconds() const { return timeoutSeconds_; }
  // These also expire at end().
  [[nodiscard]] Deadline deadline() const { return deadlineAfter(timeoutSeconds_); }
  [[nodiscard]] Deadline deadlineAfter(double seconds) const { return Deadline::after(seconds, &ended_); }

  // Ends all waits, on host and engine, and fails later calls. The first reason stays.
  void end(const Error& reason);

  [[nodiscard]] bool failed() const;
  [[nodiscard]] std::optional<Error> finalError() const;
  void check() const {
    if (failed()) throw Error(*finalError());
  }

  // Gives each recoverable fault once.
  std::optional<Error> takeRecoverable();
  // For engines whose calls are synchronous: throws what the call just made has found.
  void checkFinishedCall();

  // A peer that has gone is no failure yet, but no collective can end without it.
  // The first stays, since it may be why the others went.
  void noteDeparture(int peer) {
    int none = -1;
    departed_.compare_exchange_strong(none, peer);
  }
  [[nodiscard]] std::optional<int> departedPeer() const;

  [[nodiscard]] StatusBlock& block() const { return *block_; }  // once attached
  RejectedCalls& rejectedCalls() { return rejectedCalls_; }

 private:
  std::optional<Error> takeFromBlock();

  int rank_;
  StatusBlock* block_ = nullptr;
  std::atomic<double> timeoutSeconds_;
  std::atomic<bool> ended_ = false;
  std::atomic<int> departed_ = -1;
  RejectedCalls rejectedCalls_;

  mutable std::mutex mutex_;
  std::optional<Error> reason_;
  std::optional<Error> recoverable_;  // taken from the block, but not yet given by takeRecoverable
};

}  // namespace epccl::status
