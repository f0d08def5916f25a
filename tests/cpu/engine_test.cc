// What the API cannot arrange: hand-made workspaces, planted signals, and calls that overlap.
#include "cpu/engine.h"

#include <gtest/gtest.h>

#include "cpu/ranks.h"

namespace epccl {
namespace {

TEST(CpuEngine, MailboxesAndStepsWrapAround) {
  Ranks ranks(shallowMap(3), -5U);
  ranks.onEach([&](int rank) {
    Layer layer(ranks, rank, 300);
    for (int round = 0; round < 10; ++round) layer.checkRoundTrip(round % 3 == rank);
  });
}

TEST(CpuEngine, ManyMoreRanksThanCoresMakeProgress) {
  Ranks ranks(shallowMap(130));
  ranks.onEach([&](int rank) { Layer(ranks, rank, 8).checkRoundTrip(false); });
}

TEST(CpuEngine, AnotherThreadMayWatchTheRowCount) {
  constexpr int kTokens = 50;
  Ranks ranks(shallowMap(2));
  std::jthread watcher([&](const std::stop_token& stop) {
    while (ranks.peerRows(0) == 0 && !stop.stop_requested()) std::this_thread::yield();
  });
  ranks.onEach([&](int rank) { Layer(ranks, rank, kTokens).checkRoundTrip(false); });
  EXPECT_EQ(ranks.peerRows(0), 2U * kTokens);
}

TEST(CpuEngine, OneSweepReplacesEveryAncientSignal) {
  constexpr uint32_t kFirstStep = 1000;
  Ranks ranks(usualMap(1), kFirstStep);
  const WorkspaceMap& map = ranks.map();
  for (uint32_t index = 0; index < map.signalCount(); ++index) {
    ranks.word(0, map.signal(index)) = signalWord(kFirstStep - (1U << 30) - 1, 1);
  }
  const uint32_t sweep = ceilDiv(map.signalCount(), kScrubbedPerStep);
  for (uint32_t step = 0; step < sweep; ++step) ASSERT_EQ(ranks.exchangeHeaders(0), 0);
  for (uint32_t index = 0; index < map.signalCount(); ++index) {
    ASSERT_FALSE(isAncient(ranks.word(0, map.signal(index)), kFirstStep + sweep)) << index;
  }
}

TEST(CpuEngine, EveryAgreedFieldIsCompared) {
  for (int field = 0; field < kHostFields; ++field) {
    Ranks ranks(shallowMap(2));
    ranks.onEach(
        [&](int rank) { EXPECT_EQ(ranks.exchangeHeaders(rank, static_cast<HeaderField>(field), rank), 1); });
    for (const int rank : {0, 1}) {
      const Fault& fault = ranks.status(rank).final;
      EXPECT_EQ(fault.kind, FaultKind::kMismatch);
      EXPECT_EQ(fault.peer, 1 - rank);
      EXPECT_EQ(fault.a, field);
      EXPECT_EQ((fault.b >> 32) - (fault.b & 0xffffffff), rank == 0 ? -1 : 1);
    }
  }
}

TEST(CpuEngine, OverlappingCallsFailBoth) {
  Ranks ranks(shallowMap(2));
  std::jthread waiting([&] { EXPECT_EQ(ranks.exchangeHeaders(0), 1); });
  ranks.awaitHeader(0, 1);
  EXPECT_EQ(ranks.exchangeHeaders(0), 1);
  waiting.join();
  EXPECT_EQ(ranks.status(0).final.kind, FaultKind::kOverlap);
}

TEST(CpuEngine, ATimeoutSetDuringTheWaitNamesTheAbsentRankAndIsFinal) {
  Ranks ranks(shallowMap(3));
  ranks.status(1).timeoutNs = 0;
  std::jthread waiting([&] { EXPECT_EQ(ranks.exchangeHeaders(0), 1); });
  ranks.awaitHeader(0, 1);
  EXPECT_EQ(ranks.exchangeHeaders(1), 1);
  std::atomic_ref(ranks.status(0).timeoutNs) = kSecondNs / 5;
  waiting.join();

  EXPECT_EQ(ranks.exchangeHeaders(0), 1);
  const Fault& fault = ranks.status(0).final;
  EXPECT_EQ(fault.kind, FaultKind::kTimeout);
  EXPECT_EQ(fault.peer, 2);
  EXPECT_EQ(fault.step, 1U);
  EXPECT_GT(static_cast<uint64_t>(fault.a), kSecondNs / 5);
}

TEST(CpuEngine, AnAbortEndsTheWaitAndLeavesTheReasonToTheHost) {
  Ranks ranks(shallowMap(2));
  std::jthread waiting([&] { EXPECT_EQ(ranks.exchangeHeaders(0), 1); });
  ranks.awaitHeader(0, 1);
  std::atomic_ref(ranks.status(0).aborted) = 1;
  waiting.join();
  EXPECT_EQ(ranks.status(0).final.kind, FaultKind::kNone);
}

TEST(CpuEngine, RowsOfARankThatGaveUpAreNotTrustedInPlace) {
  Ranks ranks(shallowMap(2));
  Layer layers[] = {{ranks, 0, 4}, {ranks, 1, 4}};
  ranks.onEach([&](int rank) { EXPECT_EQ(layers[rank].dispatch(), 0); });
  ranks.status(0).timeoutNs = 0;
  EXPECT_EQ(layers[0].combine(true), 1);
  EXPECT_EQ(layers[1].combine(false), 1);
  EXPECT_EQ(ranks.status(1).final.kind, FaultKind::kAborted);
  EXPECT_EQ(ranks.status(1).final.peer, 0);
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
    EXPECT_EQ(ranks.status(1).final.kind, FaultKind::kNone);
    EXPECT_EQ(call(0, Half::kSecond), 1);
    EXPECT_EQ(ranks.status(0).final.kind, FaultKind::kEvicted);
  }
}

TEST(HostMasking, ALateCallTellsItsHostOfEveryMissingRankAndThoseOfTheirEviction) {
  Ranks ranks(maskingMap(3));
  ranks.status(1).timeoutNs = 0;
  ranks.onEach([&](int rank) {
    if (rank == 1) {
      EXPECT_EQ(ranks.exchangeHeaders(1), 0);
      return;
    }
    for (const int late : {0, 2}) {
      while (rank == 0 && std::atomic_ref(ranks.status(1).waits.of(late).overdue) == 0)
        std::this_thread::yield();
    }
    for (const int late : {0, 2}) {
      if (rank == 0) ranks.mask(1, late) = kMaskEvicted;
    }
  });
  for (const int late : {0, 2}) {
    EXPECT_EQ(ranks.mask(1, late), kMaskEvicted);
    EXPECT_EQ(ranks.exchangeHeaders(late), 1);
    EXPECT_EQ(ranks.status(late).final.kind, FaultKind::kEvicted);
    EXPECT_EQ(ranks.status(late).final.peer, 1);
    EXPECT_EQ(ranks.mask(late, 1), kMaskClear);
  }
  EXPECT_EQ(ranks.exchangeHeaders(1), 0);
}

}  // namespace
}  // namespace epccl
