#include "cpu/step/step.h"

namespace epccl::cpu {
namespace {

constexpr uint64_t kLaunch = uint64_t{1} << kLaunchShift;

}  // namespace

void Step::run(const Peers& peers, const CallCommon& common, PlanState* plan,
               const std::function<void(Step&)>& body) {
  Step step(peers, common);
  try {
    step.begin(plan);
    body(step);
    if (peers.map.spansNodes() && common.half != Half::kFirst) step.awaitFlush();
    step.membership_.requireMember();
  } catch (const GaveUp&) {
    std::atomic_ref(step.call_.state().failed).store(1);
  }
  if (common.incomplete != nullptr) {
    *common.incomplete =
        step.membership_.hasLostPeer() || std::atomic_ref(step.call_.state().failed).load() != 0;
  }
}

Step::Step(const Peers& peers, const CallCommon& common) : call_{peers, common} {}

Step::~Step() {
  if (peerRows_ != 0) std::atomic_ref(call_.state().peerRows).fetch_add(peerRows_, std::memory_order_relaxed);
  if (netRows_ != 0) std::atomic_ref(call_.state().netRows).fetch_add(netRows_, std::memory_order_relaxed);
  std::atomic_ref(call_.state().finished).fetch_add(kLaunch);
}

void Step::begin(PlanState* plan) {
  const uint64_t started = std::atomic_ref(call_.state().started).fetch_add(kLaunch);
  const bool overlaps = std::atomic_ref(call_.state().finished).load() != started;
  const std::atomic_ref completions(call_.state().completions);
  call_.step = static_cast<uint32_t>(started >> kLaunchShift) - completions.load();
  faults_.stopIfFailed();
  if (overlaps) faults_.giveUp(FaultKind::kOverlap, rank());
  membership_.requireMember();

  if (call_.common.half == Half::kSecond) {
    completions.fetch_add(1);
    call_.step = plan->splitStep;
    return;
  }
  if (call_.common.half == Half::kFirst) plan->splitStep = call_.step;
  scrub();
}

void Step::scrub() const {
  const uint32_t signals = map().signalCount();
  auto index = static_cast<uint32_t>(uint64_t{call_.step} * kScrubbedPerStep % signals);
  for (uint32_t inspected = 0; inspected < kScrubbedPerStep; ++inspected) {
    const std::atomic_ref word(
        reinterpret_cast<Signal*>(call_.peers.workspaces[rank()] + WorkspaceMap::signal(index))->word);
    uint64_t seen = word.load(std::memory_order_relaxed);
    // A peer may be writing the word right now, and then its value must stay.
    if (isAncient(seen, call_.step)) word.compare_exchange_strong(seen, expiredWord(call_.step));
    if (++index == signals) index = 0;
  }
}

// The process may end as soon as the call has, so what it staged for other nodes must have left.
void Step::awaitFlush() {
  const Signals flushed = proxySignals(proxyMap().flushed(call_.step));
  pump([&](Round& round) {
    if (!flushed.arrived(0)) round.await(kProxyPeer);
  });
}

void Step::idle(SpinTimeout& wait) const {
  if (wait.spin()) return;
  faults_.stopIfFailed();
  membership_.requireMember();
  wait.sleep();
}

}  // namespace epccl::cpu
