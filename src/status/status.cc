#include "status/status.h"

#include <utility>

namespace epccl::status {
namespace {

bool isSet(Fault& fault) {
  return std::atomic_ref(fault.kind).load(std::memory_order_acquire) != FaultKind::kNone;
}

}  // namespace

void Status::attach(StatusBlock* block) {
  block_ = block;
  setTimeout(timeoutSeconds_);
}

void Status::setTimeout(double seconds) {
  timeoutSeconds_ = seconds;
  if (block_ != nullptr) std::atomic_ref(block_->timeoutNs).store(static_cast<uint64_t>(seconds * 1e9));
}

void Status::end(const Error& reason) {
  const std::lock_guard lock(mutex_);
  if (!reason_) reason_ = block_ != nullptr && isSet(block_->final) ? describe(block_->final, rank_) : reason;
  ended_ = true;
  if (block_ != nullptr) std::atomic_ref(block_->aborted).store(1);
}

bool Status::failed() const { return ended_ || (block_ != nullptr && isSet(block_->final)); }

std::optional<Error> Status::finalError() const {
  if (!failed()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return reason_ ? *reason_ : describe(block_->final, rank_);
}

std::optional<Error> Status::takeFromBlock() {
  if (!isSet(block_->recoverable)) return std::nullopt;
  Error error = describe(block_->recoverable, rank_);
  std::atomic_ref(block_->recoverable.kind).store(FaultKind::kNone, std::memory_order_release);
  return error;
}

std::optional<Error> Status::takeRecoverable() {
  const std::lock_guard lock(mutex_);
  return recoverable_ ? std::exchange(recoverable_, std::nullopt) : takeFromBlock();
}

void Status::checkFinishedCall() {
  check();
  const std::lock_guard lock(mutex_);
  if (std::optional<Error> found = takeFromBlock()) {
    if (!recoverable_) recoverable_ = found;
    throw Error(*found);
  }
}

std::optional<int> Status::departedPeer() const {
  const int peer = departed_;
  return peer < 0 ? std::nullopt : std::optional(peer);
}

}  // namespace epccl::status
