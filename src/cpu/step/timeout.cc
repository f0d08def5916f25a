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

bool SpinTimeout::spin(const Peers& peers) {
  const Clock::time_point now = Clock::now();
  if (began_ == Clock::time_point{}) began_ = now;
  lasted_ = now - began_;
  if (lasted_ >= kSpinTime) return false;
  peers.crowded ? std::this_thread::yield() : relaxCore();
  return true;
}

void SpinTimeout::sleep(const Peers& peers, int timeOuts) {
  isOver_ = static_cast<uint64_t>(nanoseconds()) > timeOuts * std::atomic_ref(peers.status->timeoutNs).load();
  if (isOver_) return;
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(lasted_ / kSleepsPerWait, kLongestSleep));
}

}  // namespace epccl::cpu
