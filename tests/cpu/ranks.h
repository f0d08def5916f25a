// CPU engines that are wired by hand, and a small layer to run on them.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "cpu/engine.h"

namespace epccl {

inline constexpr uint64_t kSecondNs = 1'000'000'000;

// Ranks in one process, wired without a communicator.
class Ranks {
 public:
  explicit Ranks(const WorkspaceMap& map, uint32_t firstStep = 1, std::span<const ProxyChannel> proxies = {})
      : map_(map), statuses_(map.ranks) {
    for (int rank = 0; rank < map.ranks; ++rank) {
      engines_.push_back(makeCpuEngine());
      memory_.push_back(engines_.back()->allocator().allocate(map.bytes));
      workspaces_.push_back(memory_.back()->data());
      writeInitialImage(map, firstStep, workspaces_.back());
    }
    for (int rank = 0; rank < map.ranks; ++rank) {
      statuses_[rank].timeoutNs = 100 * kSecondNs;
      const ProxyChannel proxy = proxies.empty() ? ProxyChannel{} : proxies[rank];
      std::vector<std::byte*> mapped = workspaces_;
      for (int peer = 0; proxy.topology != nullptr && peer < map.ranks; ++peer) {
        if (proxy.topology->nodeOf(peer) != proxy.topology->nodeOf(rank)) mapped[peer] = nullptr;
      }
      engines_[rank]->attach(
          {.rank = rank, .map = map, .workspaces = mapped, .status = &statuses_[rank], .proxy = proxy});
    }
  }

  const WorkspaceMap& map() const { return map_; }
  StatusBlock& status(int rank) { return statuses_[rank]; }
  Engine& engine(int rank) { return *engines_[rank]; }
  std::atomic_ref<uint64_t> word(int rank, uint64_t offset) {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(workspaces_[rank] + offset));
  }

  std::byte* workspace(int rank) { return workspaces_[rank]; }
  std::atomic_ref<Mask> mask(int rank, int peer) {
    return std::atomic_ref(reinterpret_cast<Mask*>(workspaces_[rank] + map_.maskOffset)[peer]);
  }

  uint64_t peerRows(int rank) {
    uint64_t rows = 0;
    engine(rank).allocator().copy(&rows, workspaces_[rank] + offsetof(RankState, peerRows), sizeof rows);
    return rows;
  }

  void onEach(const std::function<void(int)>& work) {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < map_.ranks; ++rank) threads.emplace_back(work, rank);
  }

  // An all-to-all of nothing, which is headers alone. Returns `incomplete`.
  int32_t exchangeHeaders(int rank, HeaderField oddField = kFieldOperation, uint32_t oddValue = 0) {
    const std::vector<int64_t> counts(map_.ranks);
    int32_t incomplete = -1;
    AllToAllCall call{.common = {.tiling = tileAllToAll(map_), .incomplete = &incomplete},
                      .sendCounts = counts.data(),
                      .elementBytes = 1};
    call.common.fields[kFieldOperation] = static_cast<uint32_t>(Operation::kAllToAllv);
    call.common.fields[oddField] += oddValue;
    engines_[rank]->run(call, nullptr);
    return incomplete;
  }

  void awaitHeader(int rank, uint32_t step) {
    while (stepOf(word(rank, map_.header(step, rank, kFieldHigh))) != step) std::this_thread::yield();
  }

 private:
  WorkspaceMap map_;
  std::vector<StatusBlock> statuses_;
  std::vector<std::unique_ptr<Engine>> engines_;
  std::vector<std::unique_ptr<Memory>> memory_;
  std::vector<std::byte*> workspaces_;
};

inline WorkspaceMap usualMap(int ranks) { return WorkspaceMap::make({ranks, 1 << 20}); }

// ProxySignals of two entries, so that they wrap at once and take little memory.
inline WorkspaceMap shallowMap(int ranks, const Topology* topology = nullptr) {
  WorkspaceMap map = WorkspaceMap::make({.ranks = ranks, .ringBytes = 1 << 20, .topology = topology});
  map.mailboxDepth = 2;
  map.bankSignals =
      ranks * (kHeaderStride + map.countsStride + 2 * map.mailboxDepth) + map.relayPairs * map.mailboxDepth;
  map.scratchOffset = map.signal(map.signalCount());
  return map;
}

// One rank's plan and buffers. Each rank has one expert, and a token is floats that name it.
class Layer {
 public:
  static constexpr int kTopk = 2;
  static constexpr int kHidden = 32;
  static constexpr int64_t kRowBytes = kHidden * sizeof(float);

  Layer(Ranks& ranks, int rank, int tokens, NetPath path = NetPath::kRelay)
      : ranks_(ranks), rank_(rank), received_(kTopk * tokens * kHidden), sums_(tokens * kHidden) {
    const int size = ranks.map().ranks;
    plan_ = {.experts = size,
             .topk = kTopk,
             .localExperts = 1,
             .alignment = 1,
             .layout = epcclRankMajor,
             .path = path,
             .maxTokens = tokens,
             .maxRecvTokens = kTopk * tokens,
             .cookie = 1};
    memory_ = ranks.engine(rank).allocator().allocate(plan_.layOut(size, ranks.map().spansNodes(), nullptr));
    plan_.layOut(size, ranks.map().spansNodes(), memory_->data());
    for (int token = 0; token < tokens; ++token) {
      rows_.insert(rows_.end(), kHidden, static_cast<float>(rank * tokens + token));
      ids_.insert(ids_.end(), {(rank + 1) % size, (rank + 2 + token % (size - 1)) % size});
      if (ids_.back() == ids_[ids_.size() - 2]) ids_.back() = rank;
    }
  }

  int32_t dispatch(Half half = Half::kWhole) {
    const Tiling tiling = tileDispatch(ranks_.map(), {.topk = kTopk, .bytes = kRowBytes}, false, plan_.path);
    return run(DispatchCall{.common = common(Operation::kDispatch, tiling, half),
                            .plan = plan_,
                            .in = {.tokens = plan_.maxTokens,
                                   .ids = ids_.data(),
                                   .idType = ncclInt32,
                                   .rows = rows_.data(),
                                   .type = ncclFloat32,
                                   .hidden = kHidden},
                            .out = {.rows = received_.data(), .capacity = plan_.maxRecvTokens},
                            .inRowBytes = kRowBytes,
                            .outRowBytes = kRowBytes});
  }

  int32_t combine(bool inPlace, Half half = Half::kWhole) {
    const std::vector<uint64_t> addresses(ranks_.map().ranks, reinterpret_cast<uintptr_t>(received_.data()));
    return run(CombineCall{.common = common(Operation::kCombine,
                                            tileCombine(ranks_.map(), kRowBytes, 0, false, plan_.path), half),
                           .plan = plan_,
                           .in = {.rows = received_.data(), .type = ncclFloat32, .hidden = kHidden},
                           .out = {.rows = sums_.data(), .tokens = plan_.maxTokens},
                           .rowBytes = kRowBytes,
                           .readableInPlace = inPlace,
                           .registeredRows = {inPlace ? addresses.data() : nullptr}});
  }

  // Each token has come back once from each of its ranks, other than `missing`.
  void checkSums(int missing) const {
    for (size_t index = 0; index < rows_.size(); ++index) {
      const size_t token = index / kHidden;
      const int terms = (ids_[kTopk * token] != missing) + (ids_[kTopk * token + 1] != missing);
      ASSERT_EQ(sums_[index], terms * rows_[index]) << "rank " << rank_ << ", token " << token;
    }
  }

  void checkRoundTrip(bool inPlace, int missing = -1) {
    std::fill(sums_.begin(), sums_.end(), -1.0F);
    ASSERT_EQ(dispatch(), 0);
    ASSERT_EQ(combine(inPlace), 0);
    checkSums(missing);
    for (float& row : rows_) row += 1;
  }

 private:
  CallCommon common(Operation operation, const Tiling& tiling, Half half) {
    CallCommon common{.half = half, .tiling = tiling, .incomplete = &incomplete_};
    common.fields[kFieldOperation] = static_cast<uint32_t>(operation);
    common.fields[kFieldExperts] = plan_.experts | plan_.localExperts << 16;
    common.fields[kFieldLayout] = static_cast<uint32_t>(plan_.path) << 8;
    return common;
  }
  template <class Call>
  int32_t run(const Call& call) {
    ranks_.engine(rank_).run(call, nullptr);
    return incomplete_;
  }

  Ranks& ranks_;
  int rank_;
  PlanView plan_;
  std::unique_ptr<Memory> memory_;
  std::vector<int32_t> ids_;
  std::vector<float> rows_;
  std::vector<float> received_;
  std::vector<float> sums_;
  int32_t incomplete_ = -1;
};

}  // namespace epccl
