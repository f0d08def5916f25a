#include "base/deadline.h"

#include <poll.h>

#include <algorithm>

#include "base/error.h"

namespace epccl {
namespace {

constexpr double kLongestSeconds = 1e9;  // Keeps the clock's nanoseconds from overflowing.
constexpr int64_t kAbortCheckMilliseconds = 50;

}  // namespace

Deadline::Deadline(double seconds, const std::atomic<bool>* abort)
    : seconds_(seconds),
      end_(Clock::now() + std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(
                              seconds > 0 ? std::min(seconds, kLongestSeconds) : 0.0))),
      abort_(abort) {}

Deadline Deadline::after(double seconds, const std::atomic<bool>* abort) { return {seconds, abort}; }

int Deadline::pollMilliseconds() const {
  const int64_t left = std::chrono::ceil<std::chrono::milliseconds>(end_ - Clock::now()).count();
  return static_cast<int>(std::clamp<int64_t>(left, 0, kAbortCheckMilliseconds));
}

void Deadline::check(std::string_view doing) const {
  if (aborted()) fail(ncclRemoteError, "aborted while {}", doing);
  if (expired()) fail(ncclRemoteError, "timed out after {} s while {}", seconds_, doing);
}

bool Deadline::waitFor(int fd, short events) const {
  do {
    pollfd watched{fd, events, 0};
    const int ready = poll(&watched, 1, pollMilliseconds());
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) failErrno("poll");
  } while (!expired());
  return false;
}

}  // namespace epccl
