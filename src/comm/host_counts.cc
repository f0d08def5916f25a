#include "comm/host_counts.h"

#include <thread>

#include "protocol/signal.h"

namespace epccl::comm {

HostCounts::HostCounts(Allocator& allocator, int mostLocalExperts)
    : answerWords_(kCountsExperts + mostLocalExperts),
      memory_(allocator.allocateHost(kAnswers * answerWords_ * sizeof(uint64_t))) {}

uint64_t* HostCounts::wordsOf(Request request) const {
  return reinterpret_cast<uint64_t*>(memory_->data()) + request % kAnswers * answerWords_;
}

uint32_t HostCounts::await(Request request, int word, const status::Status& status) const {
  using namespace std::chrono_literals;
  constexpr auto kSpin = 2ms;  // a sleep overshoots by more than a decode step takes
  constexpr auto kGrace = 1s;  // the call's own time-out says more, so it gets to come first
  constexpr Deadline::Clock::duration kLongestTurn = 100ms;  // in a longer one the process was stopped
  std::optional<Deadline::Clock::time_point> last;
  Deadline::Clock::duration waited{};
  for (;;) {
    if (latest_ - request >= kAnswers) {
      fail(ncclInvalidUsage,
           "the counts are gone: {} later calls have used EPCCL_HOST_COUNTS, and {} are kept",
           latest_ - request, kAnswers);
    }
    const uint64_t answer = std::atomic_ref(wordsOf(request)[word]).load(std::memory_order_acquire);
    status.check();
    if (stepOf(answer) == ticket(request)) return valueOf(answer);

    const auto now = Deadline::Clock::now();
    waited += std::min(now - last.value_or(now), kLongestTurn);
    last = now;
    const double limit = status.timeoutSeconds() + status.overtimeSeconds();
    if (waited > std::chrono::duration<double>(limit) + kGrace)
      fail(ncclRemoteError, "timed out after {} s waiting for counts; has the stream reached the call?",
           limit);
    if (waited < kSpin) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
  }
}

}  // namespace epccl::comm
