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
  if (!reason_)
    reason_ =
        block_ != nullptr && isSet(block_->final) ? describeFinal() : withLateCounter(reason, lateCounter());
  ended_ = true;
  if (block_ != nullptr) std::atomic_ref(block_->aborted).store(1);
}

bool Status::failed() const { return ended_ || (block_ != nullptr && isSet(block_->final)); }

std::optional<Error> Status::finalError() const {
  if (!failed()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  if (!failed()) return std::nullopt;  // it has been revived
  return reason_ ? *reason_ : describeFinal();
}

Error Status::describeFinal() const {
  Fault fault = block_->final;
  if (fault.kind == FaultKind::kTimeout && fault.peer != -1 && !culprits_.empty() &&
      std::ranges::find(culprits_, fault.peer) == culprits_.end()) {
    fault.peer = culprits_.front();
  }
  return describe(fault, rank_, lateCounter());
}

LateCounter Status::lateCounter() const {
  return LateCounter::of(block_ != nullptr ? std::atomic_ref(block_->lateCounter).load() : 0);
}

void Status::blame(std::vector<int> culprits) {
  const std::lock_guard lock(mutex_);
  if (!failed()) culprits_ = std::move(culprits);
}

void Status::revive() {
  const std::lock_guard lock(mutex_);
  reason_.reset();
  std::atomic_ref(block_->final.kind).store(FaultKind::kNone);
  std::atomic_ref(block_->aborted).store(0);
  std::atomic_ref(block_->lateCounter).store(0);
  ended_ = false;
}

void Status::report(const Error& recoverable) {
  const std::lock_guard lock(mutex_);
  if (!recoverable_) recoverable_ = recoverable;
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
