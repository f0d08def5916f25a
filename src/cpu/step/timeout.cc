#include "cpu/step/timeout.h"

#include <algorithm>
#include <thread>

namespace epccl::cpu {
namespace {

using namespace std::chrono_literals;

// Longer than the shortest sleep takes, or two ranks would keep sending each other to sleep.
constexpr auto kSpinTime = 250us;
// A sleep is a fraction of the wait so far: it adds little to any wait, and long waits cost no CPU.
constexpr int kSleepsPerWait = 8;
constexpr auto kLongestSleep = 20ms;

void relaxCore() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

bool SpinTimeout::spin() {
  const Clock::time_point now = Clock::now();
  if (began_ == Clock::time_point{}) began_ = now;
  lasted_ = now - began_;
  if (lasted_ >= kSpinTime) return false;
  call_->peers.crowded ? std::this_thread::yield() : relaxCore();
  return true;
}

void SpinTimeout::sleep() {
  isOver_ = static_cast<uint64_t>(nanoseconds()) > std::atomic_ref(call_->peers.status->timeoutNs).load();
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(lasted_ / kSleepsPerWait, kLongestSleep));
}

void SpinTimeout::mark(int awaited) const {
  Waits& waits = call_->peers.status->waits;
  Waits::Marks& marks = waits.of(awaited == call_->peers.rank ? -1 : awaited);
  std::atomic_ref(marks.awaited).store(1);
  if (!isOver_) return;
  std::atomic_ref(waits.call).store(signalWord(call_->step, static_cast<uint32_t>(call_->common.named())));
  std::atomic_ref(marks.overdue).store(1);
}

}  // namespace epccl::cpu
