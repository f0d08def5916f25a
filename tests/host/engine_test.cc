// What the API cannot arrange: hand-made workspaces, planted signals, and calls that overlap.
#include "host/engine.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cstring>
#include <functional>
#include <thread>
#include <vector>

namespace epccl {
namespace {

constexpr uint64_t kSecondNs = 1'000'000'000;

// Ranks in one process, wired without a communicator.
class Ranks {
 public:
  explicit Ranks(const WorkspaceMap& map, uint32_t firstStep = 1) : map_(map), links_(map.ranks) {
    for (int rank = 0; rank < map.ranks; ++rank) {
      engines_.push_back(makeHostEngine());
      memory_.push_back(engines_.back()->allocate(map.bytes));
      workspaces_.push_back(memory_.back()->data());
      writeInitialImage(map, firstStep, workspaces_.back());
    }
    for (int rank = 0; rank < map.ranks; ++rank) {
      links_[rank].timeoutNs = 100 * kSecondNs;
      engines_[rank]->attach({.rank = rank, .map = map, .workspaces = workspaces_, .link = &links_[rank]});
    }
  }

  const WorkspaceMap& map() const { return map_; }
  HostLink& link(int rank) { return links_[rank]; }
  Engine& engine(int rank) { return *engines_[rank]; }
  std::atomic_ref<uint64_t> word(int rank, uint64_t offset) {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(workspaces_[rank] + offset));
  }

  std::atomic_ref<Mask> mask(int rank, int peer) {
    return std::atomic_ref(reinterpret_cast<Mask*>(workspaces_[rank] + map_.maskOffset)[peer]);
  }

  uint64_t peerRows(int rank) {
    uint64_t rows = 0;
    engine(rank).copy(&rows, workspaces_[rank] + offsetof(RankState, peerRows), sizeof rows);
    return rows;
  }

  void onEach(const std::function<void(int)>& work) {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < map_.ranks; ++rank) threads.emplace_back(work, rank);
  }

  // An all-to-all of nothing, which is headers alone. Returns `incomplete`.
  int32_t greet(int rank, HeaderField oddField = kFieldOperation, uint32_t oddValue = 0) {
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
  std::vector<HostLink> links_;
  std::vector<std::unique_ptr<Engine>> engines_;
  std::vector<std::unique_ptr<Memory>> memory_;
  std::vector<std::byte*> workspaces_;
};

WorkspaceMap usualMap(int ranks) { return WorkspaceMap::make({ranks, 1 << 20}); }

// Mailboxes of two entries, so that they wrap at once and take little memory.
WorkspaceMap shallowMap(int ranks) {
  WorkspaceMap map = usualMap(ranks);
  map.mailboxDepth = 2;
  map.bankSignals = ranks * (kHeaderStride + map.countsStride + 2 * map.mailboxDepth);
  map.scratchOffset = map.signal(map.signalCount());
  return map;
}

// One rank's plan and buffers. Each rank has one expert, and a token is one float that names it.
class Layer {
 public:
  static constexpr int kTopk = 2;

  Layer(Ranks& ranks, int rank, int tokens)
      : ranks_(ranks), rank_(rank), received_(kTopk * tokens), sums_(tokens) {
    const int size = ranks.map().ranks;
    plan_ = {.experts = size,
             .topk = kTopk,
             .localExperts = 1,
             .alignment = 1,
             .layout = epcclRankMajor,
             .maxTokens = tokens,
             .maxRecvTokens = kTopk * tokens,
             .cookie = 1};
    memory_ = ranks.engine(rank).allocate(plan_.layOut(size, false, nullptr));
    plan_.layOut(size, false, memory_->data());
    for (int token = 0; token < tokens; ++token) {
      rows_.push_back(static_cast<float>(rank * tokens + token));
      ids_.insert(ids_.end(), {(rank + 1) % size, (rank + 2 + token % (size - 1)) % size});
      if (ids_.back() == ids_[ids_.size() - 2]) ids_.back() = rank;
    }
  }

  int32_t dispatch(Half half = Half::kWhole) {
    const Tiling tiling = tileDispatch(ranks_.map(), {.topk = kTopk, .bytes = sizeof(float)}, false);
    return run(DispatchCall{.common = common(Operation::kDispatch, tiling, half),
                            .plan = plan_,
                            .in = {.tokens = std::ssize(rows_),
                                   .ids = ids_.data(),
                                   .idType = ncclInt32,
                                   .rows = rows_.data(),
                                   .type = ncclFloat32,
                                   .hidden = 1},
                            .out = {.rows = received_.data(), .capacity = std::ssize(received_)},
                            .inRowBytes = sizeof(float),
                            .outRowBytes = sizeof(float)});
  }

  int32_t combine(bool inPlace, Half half = Half::kWhole) {
    const std::vector<uint64_t> addresses(ranks_.map().ranks, reinterpret_cast<uintptr_t>(received_.data()));
    return run(CombineCall{
        .common = common(Operation::kCombine, tileCombine(ranks_.map(), sizeof(float), 0, false), half),
        .plan = plan_,
        .in = {.rows = received_.data(), .type = ncclFloat32, .hidden = 1},
        .out = {.rows = sums_.data(), .tokens = std::ssize(sums_)},
        .rowBytes = sizeof(float),
        .readableInPlace = inPlace,
        .windowAddresses = inPlace ? addresses.data() : nullptr});
  }

  // Each token has come back once from each of its ranks, other than `missing`.
  void checkSums(int missing) const {
    for (size_t token = 0; token < rows_.size(); ++token) {
      const int terms = (ids_[kTopk * token] != missing) + (ids_[kTopk * token + 1] != missing);
      ASSERT_EQ(sums_[token], terms * rows_[token]) << "rank " << rank_ << ", token " << token;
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
    return {.fields = {static_cast<uint32_t>(operation)},
            .half = half,
            .tiling = tiling,
            .incomplete = &incomplete_};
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

TEST(HostEngine, MailboxesAndStepsWrapAround) {
  Ranks ranks(shallowMap(3), -5U);
  ranks.onEach([&](int rank) {
    Layer layer(ranks, rank, 300);
    for (int round = 0; round < 10; ++round) layer.checkRoundTrip(round % 3 == rank);
  });
}

TEST(HostEngine, ManyMoreRanksThanCoresMakeProgress) {
  Ranks ranks(shallowMap(130));
  ranks.onEach([&](int rank) { Layer(ranks, rank, 8).checkRoundTrip(false); });
}

TEST(HostEngine, AnotherThreadMayWatchTheRowCount) {
  constexpr int kTokens = 50;
  Ranks ranks(shallowMap(2));
  std::jthread watcher([&](const std::stop_token& stop) {
    while (ranks.peerRows(0) == 0 && !stop.stop_requested()) std::this_thread::yield();
  });
  ranks.onEach([&](int rank) { Layer(ranks, rank, kTokens).checkRoundTrip(false); });
  EXPECT_EQ(ranks.peerRows(0), 2U * kTokens);
}

TEST(HostEngine, OneSweepReplacesEveryAncientSignal) {
  constexpr uint32_t kFirstStep = 1000;
  Ranks ranks(usualMap(1), kFirstStep);
  const WorkspaceMap& map = ranks.map();
  for (uint32_t index = 0; index < map.signalCount(); ++index) {
    ranks.word(0, map.signal(index)) = signalWord(kFirstStep - (1U << 30) - 1, 1);
  }
  const uint32_t sweep = ceilDiv(map.signalCount(), kScrubbedPerStep);
  for (uint32_t step = 0; step < sweep; ++step) ASSERT_EQ(ranks.greet(0), 0);
  for (uint32_t index = 0; index < map.signalCount(); ++index) {
    ASSERT_FALSE(isAncient(ranks.word(0, map.signal(index)), kFirstStep + sweep)) << index;
  }
}

TEST(HostEngine, EveryAgreedFieldIsCompared) {
  for (int field = 0; field < kHostFields; ++field) {
    Ranks ranks(shallowMap(2));
    ranks.onEach([&](int rank) { EXPECT_EQ(ranks.greet(rank, static_cast<HeaderField>(field), rank), 1); });
    for (const int rank : {0, 1}) {
      const Fault& fault = ranks.link(rank).final;
      EXPECT_EQ(fault.kind, FaultKind::kMismatch);
      EXPECT_EQ(fault.peer, 1 - rank);
      EXPECT_EQ(fault.a, field);
      EXPECT_EQ((fault.b >> 32) - (fault.b & 0xffffffff), rank == 0 ? -1 : 1);
    }
  }
}

TEST(HostEngine, OverlappingCallsFailBoth) {
  Ranks ranks(shallowMap(2));
  std::jthread waiting([&] { EXPECT_EQ(ranks.greet(0), 1); });
  ranks.awaitHeader(0, 1);
  EXPECT_EQ(ranks.greet(0), 1);
  waiting.join();
  EXPECT_EQ(ranks.link(0).final.kind, FaultKind::kOverlap);
}

TEST(HostEngine, ATimeoutSetDuringTheWaitNamesTheAbsentRankAndIsFinal) {
  Ranks ranks(shallowMap(3));
  ranks.link(1).timeoutNs = 0;
  std::jthread waiting([&] { EXPECT_EQ(ranks.greet(0), 1); });
  ranks.awaitHeader(0, 1);
  EXPECT_EQ(ranks.greet(1), 1);
  std::atomic_ref(ranks.link(0).timeoutNs) = kSecondNs / 5;
  waiting.join();

  EXPECT_EQ(ranks.greet(0), 1);
  const Fault& fault = ranks.link(0).final;
  EXPECT_EQ(fault.kind, FaultKind::kTimeout);
  EXPECT_EQ(fault.peer, 2);
  EXPECT_EQ(fault.step, 1U);
  EXPECT_GT(static_cast<uint64_t>(fault.a), kSecondNs / 5);
}

TEST(HostEngine, AnAbortEndsTheWaitAndLeavesTheReasonToTheHost) {
  Ranks ranks(shallowMap(2));
  std::jthread waiting([&] { EXPECT_EQ(ranks.greet(0), 1); });
  ranks.awaitHeader(0, 1);
  std::atomic_ref(ranks.link(0).aborted) = 1;
  waiting.join();
  EXPECT_EQ(ranks.link(0).final.kind, FaultKind::kNone);
}

TEST(HostEngine, RowsOfARankThatGaveUpAreNotTrustedInPlace) {
  Ranks ranks(shallowMap(2));
  Layer layers[] = {{ranks, 0, 4}, {ranks, 1, 4}};
  ranks.onEach([&](int rank) { EXPECT_EQ(layers[rank].dispatch(), 0); });
  ranks.link(0).timeoutNs = 0;
  EXPECT_EQ(layers[0].combine(true), 1);
  EXPECT_EQ(layers[1].combine(false), 1);
  EXPECT_EQ(ranks.link(1).final.kind, FaultKind::kAborted);
  EXPECT_EQ(ranks.link(1).final.peer, 0);
}

WorkspaceMap maskingMap(int ranks) {
  WorkspaceMap map = shallowMap(ranks);
  map.masking = true;
  return map;
}

// Rank 0 sends its header and its first rows, and no more. The others are told so as the watchdog would.
TEST(HostMasking, ARankLostInTheMiddleOfACallSpoilsOnlyThatCall) {
  for (const bool inCombine : {false, true}) {
    Ranks ranks(maskingMap(3));
    Layer layers[] = {{ranks, 0, 40}, {ranks, 1, 40}, {ranks, 2, 40}};
    if (inCombine) ranks.onEach([&](int rank) { EXPECT_EQ(layers[rank].dispatch(), 0); });
    const auto call = [&](int rank, Half half) {
      return inCombine ? layers[rank].combine(false, half) : layers[rank].dispatch(half);
    };
    EXPECT_EQ(call(0, Half::kFirst), 0);
    ranks.onEach([&](int rank) {
      if (rank != 0) {
        EXPECT_EQ(call(rank, Half::kWhole), 1);
        layers[rank].checkRoundTrip(false, 0);
        return;
      }
      const uint32_t step = inCombine ? 2 : 1;
      for (const int survivor : {1, 2}) {  // a credit shows that it has counted rank 0 in
        while (stepOf(ranks.word(0, ranks.map().credit(step, survivor, 0))) != step)
          std::this_thread::yield();
      }
      for (const int survivor : {1, 2}) ranks.mask(survivor, 0) = kMaskEvicted;
    });
    EXPECT_EQ(ranks.link(1).final.kind, FaultKind::kNone);
    EXPECT_EQ(call(0, Half::kSecond), 1);
    EXPECT_EQ(ranks.link(0).final.kind, FaultKind::kEvicted);
  }
}

TEST(HostMasking, ATimeOutLeavesOutEveryMissingRankAndTellsIt) {
  Ranks ranks(maskingMap(3));
  ranks.link(1).timeoutNs = 0;
  EXPECT_EQ(ranks.greet(1), 0);
  for (const int late : {0, 2}) {
    EXPECT_EQ(ranks.mask(1, late), kMaskEvicted);
    EXPECT_EQ(ranks.greet(late), 1);
    EXPECT_EQ(ranks.link(late).final.kind, FaultKind::kEvicted);
    EXPECT_EQ(ranks.link(late).final.peer, 1);
    EXPECT_EQ(ranks.mask(late, 1), kMaskClear);
  }
  EXPECT_EQ(ranks.greet(1), 0);
}

}  // namespace
}  // namespace epccl
