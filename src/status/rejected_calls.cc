#include "status/rejected_calls.h"

namespace epccl::status {

void RejectedCalls::note(const char* message) noexcept {
  const std::lock_guard lock(mutex_);
  constexpr int kCountBits = 16;
  mark_ = (mark_ >> kCountBits == eagerLaunches_ ? mark_.load() : eagerLaunches_ << kCountBits) + 1;
  try {
    latest_ = {latest_.number + 1, eagerLaunches_, message};
    unanswered_ = latest_.number;
  } catch (const std::bad_alloc&) {
    // The time-out still releases the peers.
  }
}

void RejectedCalls::restart() {
  eagerLaunches_ = 0;
  mark_ = 0;
  answer();
}

std::optional<RejectedCalls::Rejection> RejectedCalls::unanswered() const {
  const std::lock_guard lock(mutex_);
  return unanswered_ != 0 ? std::optional(latest_) : std::nullopt;
}

}  // namespace epccl::status
