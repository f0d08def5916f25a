#include "cpu/engine.h"

#include <algorithm>
#include <thread>

#include "cpu/algorithms.h"
#include "cpu/memory.h"

namespace epccl {
namespace cpu {
namespace {

class CpuEngine final : public Engine {
 public:
  int cudaDevice() const override { return -1; }
  DeviceUuid uuid() const override { return {}; }

  // Small enough to stay in cache, yet a time slice's worth for each reader when ranks share cores.
  uint64_t defaultRingBytes(int ranks, int /*ranksOnDevice*/) const override {
    constexpr uint64_t kBytesPerRank = 256 << 10;
    constexpr uint64_t kMostBytes = 8 << 20;
    return std::min(ranks * kBytesPerRank, kMostBytes);
  }

  Allocator& allocator() override { return allocator_; }

  void checkPointer(const void* /*pointer*/, const char* /*name*/) const override {}
  bool isCapturing(cudaStream_t /*stream*/) const override { return false; }

  void attach(const Wiring& wiring) override {
    peers_ = {.rank = wiring.rank,
              .map = wiring.map,
              .workspaces = {wiring.workspaces.begin(), wiring.workspaces.end()},
              .status = wiring.status,
              .crowded = wiring.map.spansNodes() ||
                         wiring.map.ranks > static_cast<int>(std::thread::hardware_concurrency()),
              .proxy = wiring.proxy};
    const Topology* topology = wiring.proxy.topology;
    for (const NetPath path : {NetPath::kRelay, NetPath::kDirect}) {
      for (int peer = 0; peer < wiring.map.ranks; ++peer) {
        peers_.links[static_cast<int>(path)].push_back(topology != nullptr
                                                           ? topology->link(wiring.rank, peer, path)
                                                           : Link{Link::kLocal, 0, Link::kLocal, 0});
      }
    }
  }
  const char* latestKernel() const override { return "cpu"; }
  int defaultSms() const override { return 0; }

  void run(const DispatchCall& call, cudaStream_t /*stream*/) override {
    Step::run(peers_, call.common, call.plan.state, [&](Step& step) { runDispatch(step, call); });
  }
  void run(const CombineCall& call, cudaStream_t /*stream*/) override {
    Step::run(peers_, call.common, call.plan.state, [&](Step& step) { runCombine(step, call); });
  }
  void run(const AllToAllCall& call, cudaStream_t /*stream*/) override {
    Step::run(peers_, call.common, nullptr, [&](Step& step) { runAllToAll(step, call); });
  }
  void run(const BalanceCall& call, cudaStream_t /*stream*/) override {
    if (call.isLocal()) return reroute(peers_, call);
    Step::run(peers_, call.common, nullptr, [&](Step& step) { runBalance(step, call); });
  }
  void run(const ReplicaTransferCall& call, cudaStream_t /*stream*/) override {
    Step::run(peers_, call.common, nullptr, [&](Step& step) { runReplicaTransfer(step, call); });
  }
  void setMask(int rank, bool masked, cudaStream_t /*stream*/) override {
    for (int peer = 0; peer < peers_.map.ranks; ++peer) {
      if (peer == peers_.rank || (rank >= 0 && peer != rank)) continue;
      Mask before = masked ? kMaskClear : kMaskSet;
      peers_.maskOf(peer).compare_exchange_strong(before, masked ? kMaskSet : kMaskClear);
    }
  }
  void getMask(int32_t* mask, cudaStream_t /*stream*/) override {
    for (int peer = 0; peer < peers_.map.ranks; ++peer) mask[peer] = peers_.maskOf(peer).load() != kMaskClear;
  }
  void countIds(const IdCountsCall& call, cudaStream_t /*stream*/) override {
    std::fill_n(call.expertSlots, call.placement.experts, 0);
    std::fill_n(call.rankTokens, call.ranks, 0);
    for (uint32_t token = 0; token < call.in.tokens; ++token) {
      uint8_t* inRank = call.rowOf(token);
      std::fill_n(inRank, call.ranks, 0);
      FoundFault unreported{};
      for (uint32_t slot = token * call.topk; slot < (token + 1) * call.topk; ++slot) {
        const int64_t id = idAt(call.in, slot);
        const int rank = rankOf(call.placement.targetOf(id, slot, nullptr, unreported));
        if (rank < 0) continue;
        ++call.expertSlots[id];
        if (inRank[rank] == 0) ++call.rankTokens[rank];
        inRank[rank] = 1;
      }
    }
  }
  void drain() override {}

 private:
  HostAllocator allocator_;
  Peers peers_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Engine> makeCpuEngine() { return std::make_unique<cpu::CpuEngine>(); }

}  // namespace epccl
