// Counts this rank's slots, plans with all ranks' counts or else follows the given table, and places the
// slots.
#include <algorithm>
#include <cstring>

#include "cpu/algorithms.h"
#include "cpu/channel/cursors.h"
#include "cpu/channel/direct.h"
#include "cpu/step/header_exchange.h"
#include "protocol/balancing/planner.h"
#include "protocol/balancing/shares.h"

namespace epccl::cpu {
namespace {

class Balancer {
 public:
  Balancer(const Peers& peers, const BalanceCall& call)
      : peers_(peers),
        call_(call),
        shape_(call.replicas),
        tableMemory_(PlaceTable::bytesFor(shape_)),
        table_(shape_, {tableMemory_.data()}),
        loads_(shape_.experts),
        nextRow_(shape_.experts) {
    table_.readOwners(kTeam, fault_);
    if (call.readsTable(peers.map.masking)) table_.readReplicas(kTeam, nullptr, fault_);
    for (int rank = 0; rank < shape_.ranks; ++rank)
      table_.node[rank] =
          static_cast<int16_t>(peers.proxy.topology != nullptr ? peers.proxy.topology->nodeOf(rank) : 0);
    countSlots();
  }

  const FoundFault& fault() const { return fault_; }

  // Turns our loads into those of all ranks.
  void exchangeLoads(Step& step) {
    const std::vector<uint32_t> ours = loads_;
    const size_t bytes = std::span(ours).size_bytes();
    sendHeaders(step, [&](int /*peer*/) -> OutgoingHeader {
      return {.tail = {.count = *table_.hash}, .linkItems = 1};
    });
    RingWriter writer(step, [&](int /*peer*/, uint32_t /*item*/, std::byte* record) {
      std::memcpy(record, ours.data(), bytes);
      return true;
    });
    for (int peer = 0; peer < step.ranks(); ++peer) {
      if (peer != step.rank()) writer.open(peer, ringBetween(step, step.rank(), peer), 1);
    }
    awaitHeaders(step);

    std::vector<uint64_t> sums(shape_.experts);
    std::vector<uint32_t> theirs(shape_.experts);
    for (int peer = 0; peer < step.ranks(); ++peer) {
      const void* loads = peer == step.rank() ? ours.data() : awaitLoads(step, peer);
      if (loads == nullptr) {
        table_.node[peer] = PlaceTable::kNone;
        continue;
      }
      if (headerOf(step, peer).count != *table_.hash) otherTable_ = peer;
      std::memcpy(theirs.data(), loads, bytes);
      if (peer == step.rank()) std::ranges::copy(sums, nextRow_.begin());
      for (int expert = 0; expert < shape_.experts; ++expert) sums[expert] += unpackLoad(theirs[expert]);
    }
    step.membership().requireMember();  // or those rings may have held anything
    if (otherTable_ >= 0) fault_.note(FaultKind::kOtherTable, otherTable_, 0);
    for (int expert = 0; expert < shape_.experts; ++expert)
      loads_[expert] = rebalances() ? packLoad(sums[expert]) : sums[expert];
  }

  void plan() {
    std::vector<std::byte> memory(Planner::bytesFor(shape_));
    const Planner planner(table_, loads_.data(), {memory.data()});
    planner.keep(kTeam,
                 [&](int expert) { return otherTable_ < 0 && (rebalances() || planner.isOrphan(expert)); });
    if (rebalances()) {
      planner.rebalance(kTeam);
    } else {
      planner.start(kTeam, peers_.map.masking);
      planner.adoptOrphans(kTeam);
      const int nodes = peers_.proxy.topology != nullptr ? peers_.proxy.topology->nodes() : 1;
      for (int node = 0; node < nodes; ++node) planner.balance(kTeam, node);
    }
    planner.write(kTeam, rebalances());
  }

  void followTable() {
    for (int rank = 0; peers_.map.masking && rank < shape_.ranks; ++rank) {
      if (peers_.maskOf(rank).load() != kMaskClear) table_.node[rank] = PlaceTable::kNone;
    }
    std::vector<std::byte> memory(Shares::bytesFor(shape_));
    Shares(table_, peers_.rank, {memory.data()}).split(kTeam, loads_.data(), fault_);
  }

  void placeSlots() {
    for (uint32_t slot = 0; slot < slots_; ++slot) {
      const int expert = call_.expertOf(idAt(call_.in, slot), slot, fault_);
      call_.setPlace(slot, expert != kUnrouted ? table_.placeOfRow(expert, nextRow_[expert]++) : kUnrouted);
    }
  }

 private:
  static constexpr LoneThread kTeam{};

  bool rebalances() const { return call_.kind() == Balancing::kRebalance; }

  void countSlots() {
    slots_ = tokensToRoute(call_.in, fault_) * call_.topk;
    for (uint32_t slot = 0; slot < slots_; ++slot) {
      if (const int expert = call_.expertOf(idAt(call_.in, slot), slot, fault_); expert != kUnrouted)
        ++loads_[expert];
    }
    for (int expert = 0; expert < shape_.experts; ++expert) {
      if (call_.addedLoad != nullptr) call_.addedLoad[expert] += loads_[expert];
      if (rebalances()) loads_[expert] = packGivenLoad(call_, expert, fault_);
    }
  }

  // Null for a rank that is lost.
  static const void* awaitLoads(Step& step, int peer) {
    if (step.membership().isAbsent(peer)) return nullptr;
    const Ring ring = ringBetween(step, peer, step.rank());
    step.pump([&](Round& round) {
      if (!ring.hasArrived(0) && !step.membership().givesUpOn(peer)) round.await(peer);
    });
    return step.membership().givesUpOn(peer) ? nullptr : ring.record(0);
  }

  const Peers& peers_;
  const BalanceCall& call_;
  const Replicas& shape_;
  std::vector<std::byte> tableMemory_;
  const PlaceTable table_;
  std::vector<uint32_t> loads_;   // [E]
  std::vector<int32_t> nextRow_;  // [E] among all ranks' rows for the expert, or in epcclReroute among ours
  uint32_t slots_ = 0;
  int otherTable_ = -1;  // a rank that has one
  FoundFault fault_;
};

}  // namespace

void runBalance(Step& step, const BalanceCall& call) {
  Balancer balancer(step.peers(), call);
  balancer.exchangeLoads(step);
  balancer.plan();
  balancer.placeSlots();
  step.faults().report(balancer.fault());
}

void reroute(const Peers& peers, const BalanceCall& call) {
  Balancer balancer(peers, call);
  balancer.followTable();
  balancer.placeSlots();
  const FoundFault& found = balancer.fault();
  Fault& kept = peers.status->recoverable;
  if (!found.found() || std::atomic_ref(kept.kind).load() != FaultKind::kNone) return;
  kept.peer = kNoStep;
  kept.a = found.a;
  kept.b = found.b;
  std::atomic_ref(kept.kind).store(found.kind, std::memory_order_release);
}

}  // namespace epccl::cpu
