#include "status/status.h"

#include <utility>

namespace epccl::comm {
namespace {

bool isSet(Fault& fault) {
  return std::atomic_ref(fault.kind).load(std::memory_order_acquire) != FaultKind::kNone;
}

}  // namespace

void Status::attach(StatusBlock* link) {
  link_ = link;
  setTimeout(timeoutSeconds_);
}

void Status::setTimeout(double seconds) {
  timeoutSeconds_ = seconds;
  if (link_ != nullptr) std::atomic_ref(link_->timeoutNs).store(static_cast<uint64_t>(seconds * 1e9));
}

void Status::end(const Error& reason) {
  const std::lock_guard lock(mutex_);
  if (!reason_) reason_ = link_ != nullptr && isSet(link_->final) ? describe(link_->final, rank_) : reason;
  ended_ = true;
  if (link_ != nullptr) std::atomic_ref(link_->aborted).store(1);
}

bool Status::failed() const { return ended_ || (link_ != nullptr && isSet(link_->final)); }

std::optional<Error> Status::finalError() const {
  if (!failed()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return reason_ ? *reason_ : describe(link_->final, rank_);
}

std::optional<Error> Status::takeFromLink() {
  if (!isSet(link_->recoverable)) return std::nullopt;
  Error error = describe(link_->recoverable, rank_);
  std::atomic_ref(link_->recoverable.kind).store(FaultKind::kNone, std::memory_order_release);
  return error;
}

std::optional<Error> Status::takeRecoverable() {
  const std::lock_guard lock(mutex_);
  return recoverable_ ? std::exchange(recoverable_, std::nullopt) : takeFromLink();
}

void Status::checkFinishedCall() {
  check();
  const std::lock_guard lock(mutex_);
  if (std::optional<Error> found = takeFromLink()) {
    if (!recoverable_) recoverable_ = found;
    throw Error(*found);
  }
}

std::optional<int> Status::departedPeer() const {
  const int peer = departed_;
  return peer < 0 ? std::nullopt : std::optional(peer);
}

}  // namespace epccl::comm
