#include "cpu/step/step.h"

#include <algorithm>
#include <thread>

namespace epccl::cpu {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kLaunch = uint64_t{1} << kLaunchShift;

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

void Step::run(const Peers& peers, const CallCommon& common, PlanState* plan,
               const std::function<void(Step&)>& body) {
  Step step(peers, common);
  try {
    step.begin(plan);
    body(step);
    if (peers.map.spansNodes() && common.half != Half::kFirst) step.awaitFlush();
    step.requireMembership();
  } catch (const GaveUp&) {
    // The reason is in the StatusBlock, or the host's own.
    std::atomic_ref(step.state_.failed).store(1);
  }
  if (common.incomplete != nullptr) {
    *common.incomplete = step.lostPeer_ || std::atomic_ref(step.state_.failed).load() != 0;
  }
}

Step::Step(const Peers& peers, const CallCommon& common)
    : peers_(peers), common_(common), state_(peers.stateOf(peers.rank)) {}

Step::~Step() {
  if (peerRows_ != 0) std::atomic_ref(state_.peerRows).fetch_add(peerRows_, std::memory_order_relaxed);
  if (netRows_ != 0) std::atomic_ref(state_.netRows).fetch_add(netRows_, std::memory_order_relaxed);
  std::atomic_ref(state_.finished).fetch_add(kLaunch);
}

void Step::begin(PlanState* plan) {
  const uint64_t started = std::atomic_ref(state_.started).fetch_add(kLaunch);
  const bool overlaps = std::atomic_ref(state_.finished).load() != started;
  const std::atomic_ref completions(state_.completions);
  number_ = static_cast<uint32_t>(started >> kLaunchShift) - completions.load();
  if (failed()) throw GaveUp{};
  if (overlaps) giveUp(FaultKind::kOverlap, rank());
  requireMembership();

  if (common_.half == Half::kSecond) {
    completions.fetch_add(1);
    number_ = plan->splitStep;
    return;
  }
  if (common_.half == Half::kFirst) plan->splitStep = number_;
  scrub();
}

void Step::scrub() const {
  const uint32_t signals = map().signalCount();
  auto index = static_cast<uint32_t>(uint64_t{number_} * kScrubbedPerStep % signals);
  for (uint32_t inspected = 0; inspected < kScrubbedPerStep; ++inspected) {
    const std::atomic_ref word(
        reinterpret_cast<Signal*>(peers_.workspaces[rank()] + WorkspaceMap::signal(index))->word);
    uint64_t seen = word.load(std::memory_order_relaxed);
    // A peer may be writing the word right now, and then its value must stay.
    if (isAncient(seen, number_)) word.compare_exchange_strong(seen, expiredWord(number_));
    if (++index == signals) index = 0;
  }
}

// The process may end as soon as the call has, so what it staged for other nodes must have left.
void Step::awaitFlush() {
  const Signals flushed = proxySignals(proxyMap().flushed(number_));
  pump([&](Round& round) {
    if (flushed.arrived(0)) return;
    round.await(kProxyPeer);
    for (int peer = 0; map().masking && peer < ranks(); ++peer) {
      if (isRemote(peer) && isEvicted(peer)) evict(peer);
    }
  });
}

void Step::idle(Wait& wait, int timeOuts) {
  const Clock::time_point now = Clock::now();
  if (wait.began == Clock::time_point{}) wait.began = now;
  wait.lasted = now - wait.began;
  if (wait.lasted < kSpinTime) {
    peers_.crowded ? std::this_thread::yield() : relaxCore();
    return;
  }
  if (failed()) throw GaveUp{};
  requireMembership();
  wait.isOver = static_cast<uint64_t>(wait.lasted.count()) >
                timeOuts * std::atomic_ref(peers_.status->timeoutNs).load();
  if (wait.isOver) return;
  std::this_thread::sleep_for(
      std::min<std::chrono::nanoseconds>(wait.lasted / kSleepsPerWait, kLongestSleep));
}

void Step::leaveOut(int peer) {
  evict(peer);
  absent_.resize(ranks());
  absent_[peer] = true;
}

void Step::lose(int peer) {
  evict(peer);
  if (common_.operation() == Operation::kAllToAllv)
    giveUp(FaultKind::kPeerLost, peer);  // it has no `incomplete`
  lostPeer_ = true;
}

// Telling a peer twice does no harm, and the watchdog evicts without telling.
void Step::evict(int peer) {
  if (failed()) throw GaveUp{};
  requireMembership();
  peers_.maskOf(peer).store(kMaskEvicted);
  if (isRemote(peer)) {
    proxySignals(proxyMap().evict(peer)).post(0, 1);
    wakeProxy();
  } else {
    // An exchange, unlike a store, keeps later writes to the rings after it.
    std::atomic_ref(peers_.stateOf(peer).evictedBy).exchange(1 + rank());
  }
}

void Step::requireMembership() {
  if (!map().masking) return;
  const uint32_t evictedBy = std::atomic_ref(state_.evictedBy).fetch_add(0);  // as in requireAlive()
  if (evictedBy != 0) giveUp(FaultKind::kEvicted, static_cast<int>(evictedBy) - 1);
}

bool Step::failed() const {
  return std::atomic_ref(state_.failed).load() != 0 || std::atomic_ref(peers_.status->aborted).load() != 0;
}

void Step::requireAlive(int peer) {
  // Adding nothing, unlike a load, keeps the reads of the rows before it.
  if (std::atomic_ref(peers_.stateOf(peer).failed).fetch_add(0) == 0) return;
  map().masking ? lose(peer) : giveUp(FaultKind::kAborted, peer);
}

void Step::write(Fault& fault, FaultKind kind, int peer, int64_t a, int64_t b) const {
  fault.peer = peer;
  fault.operation = common_.operation();
  fault.step = number_;
  fault.a = a;
  fault.b = b;
  std::atomic_ref(fault.kind).store(kind, std::memory_order_release);
}

void Step::report(FaultKind kind, int64_t a, int64_t b) {
  if (reported_) return;
  reported_ = true;
  Fault& fault = peers_.status->recoverable;
  if (std::atomic_ref(fault.kind).load() == FaultKind::kNone) write(fault, kind, rank(), a, b);
}

void Step::giveUp(FaultKind kind, int peer, int64_t a, int64_t b) {
  if (std::atomic_ref(state_.failed).exchange(1) == 0) write(peers_.status->final, kind, peer, a, b);
  throw GaveUp{};
}

}  // namespace epccl::cpu
