// Several plans and calls in flight: reuse, backward passes, split calls, shared memory and counts.
#include <algorithm>
#include <deque>

#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Ordering);
EPCCL_SUITE(Split);
EPCCL_SUITE(TokenWeights);
EPCCL_SUITE(SharedMemory);
EPCCL_SUITE(Counting);

reference::Shape smallShape(const Rank& rank, epcclLayout_t layout = epcclRankMajor) {
  return {rank.ranks, 12, 3, layout};
}

TEST_P(Ordering, TwoPlansInterleaveWithChangingPayloads) {
  run({.ranks = ranksOr(2)}, [](Rank& rank) {
    const RoutingPtr routings[] = {randomRouting(smallShape(rank), {3}, 1),
                                   randomRouting(smallShape(rank, epcclExpertMajor), {2}, 2)};
    Step first(rank, routings[0], {.hidden = 8}, {.hidden = 8});
    Step second(rank, routings[1], {.hidden = 8}, {.hidden = 8});
    for (int round = 0; round < repeats(10'000, 40) / 2; ++round) {
      rank.note(join({"round ", round}));
      first.load(routings[0], 2 * round);
      second.load(routings[1], 2 * round + 1);
      first.dispatch.run(first.plan);
      if (rank.id == 1 && round == 3) rank.lag(50);
      second.dispatch.run(second.plan);
      first.combine.run(first.plan);
      if (rank.id == 0 && round == 4) rank.lag(50);
      second.combine.run(second.plan);
      first.check();
      second.check();
      first.dispatch.in.flags = second.dispatch.in.flags = EPCCL_REUSE_ROUTING;
    }
  });
}

// Each dispatch feeds its combine directly, so one that ends early, or a row that is summed twice, shows.
TEST_P(Ordering, TwoUnitWeightsDoubleEveryTime) {
  run({.ranks = 2}, [](Rank& rank) {
    const reference::Shape shape{2, 4, 2, epcclExpertMajor};
    auto batches = makeBatches(shape, {repeats(1024, 64)});
    for (auto& batch : batches) std::ranges::fill(batch.weights, 1.0F);
    const RoutingPtr routing = makeRouting(shape, batches);
    int repeat = 0;
    const auto zerosAndOnes = [&](int source, int64_t token, void* row) {
      std::fill_n(static_cast<uint16_t*>(row), 32, (source + token + repeat) % 3 == 0 ? 0 : 0x3f80);
    };
    Step step(rank, routing, {.flags = EPCCL_WEIGHTED, .hidden = 32, .makeRow = zerosAndOnes, .omitted = ~0U},
              {.flags = EPCCL_WEIGHTED,
               .hidden = 32,
               .makeRow = [&](const reference::Target&, int source, int64_t token, void* row) {
                 zerosAndOnes(source, token, row);
               }});
    step.combine.in.rows = step.dispatch.out.rows;
    for (; repeat < repeats(1000, 10); ++repeat) {
      step.load(routing, 0);
      step.run();
      rank.wait();
      step.combine.check();
    }
  });
}

TEST_P(Ordering, ManyLayersRunForwardAndThenBackward) {
  run({.ranks = ranksOr(4)}, [](Rank& rank) {
    std::vector<RoutingPtr> routings;
    std::deque<Step> forward;
    for (int layer = 0; layer < repeats(24, 6); ++layer) {
      routings.push_back(randomRouting(smallShape(rank, kLayouts[layer % 3]), {20, 0, 33, 7}, layer));
      forward.emplace_back(rank, routings.back(), DispatchOptions{.flags = EPCCL_WEIGHTED, .hidden = 520},
                           CombineOptions{.flags = EPCCL_WEIGHTED, .hidden = 520}, layer);
    }
    for (Step& layer : forward) layer.run();
    for (Step& layer : forward) layer.check();

    for (size_t layer = forward.size(); layer-- > 0;) {
      rank.note(join({"backward, layer ", layer}));
      Dispatch ofCombine(rank, routings[layer],
                         {.flags = EPCCL_REUSE_ROUTING | EPCCL_WEIGHTED | EPCCL_SCALE_ROWS,
                          .hidden = 520,
                          .dotProducts = true},
                         100 + layer);
      Combine ofDispatch(rank, routings[layer], {.flags = EPCCL_WEIGHT_GRADS, .hidden = 520}, 100 + layer);
      ofCombine.run(forward[layer].plan);
      ofDispatch.run(forward[layer].plan);
      rank.wait();
      ofCombine.check();
      ofDispatch.check();
    }
  });
}

TEST_P(Ordering, CombineFollowsTheCapacityOfTheLatestDispatch) {
  run({.ranks = ranksOr(3)}, [](Rank& rank) {
    for (const epcclLayout_t layout : kLayouts) {
      Step roomy(rank, randomRouting(smallShape(rank, layout), {40}, 0, {50 * rank.ranks + 50}));
      roomy.runAndCheck();
      const RoutingPtr tight = randomRouting(smallShape(rank, layout), {40}, 0, {9, 0, 150});
      Dispatch dispatch(rank, tight, {.flags = EPCCL_REUSE_ROUTING | EPCCL_DROP_OVERFLOW});
      dispatch.run(roomy.plan);
      for (const ncclDataType_t type : {ncclFloat32, ncclFloat16}) {
        Combine combine(rank, tight, {.type = type, .hidden = 24});
        combine.run(roomy.plan);
        rank.wait();
        combine.check();
      }
      dispatch.check();
    }
  });
}

// ---- Split calls. ----

Step splitStep(Rank& rank, epcclLayout_t layout, int64_t tokens, uint64_t seed, int64_t hidden = 256) {
  return {rank,
          randomRouting(smallShape(rank, layout), {tokens}, seed),
          {.flags = EPCCL_SPLIT | EPCCL_WEIGHTED, .hidden = hidden},
          {.flags = EPCCL_SPLIT | EPCCL_WEIGHTED, .hidden = hidden},
          seed};
}

TEST_P(Split, TheFirstHalfWaitsForNoPeerAndHoldsNoSm) {
  run({.ranks = ranksOr(3), .splitTokens = 32, .splitRowBytes = 512}, [](Rank& rank) {
    rank.nodes.direct = true;  // a relay passes rows on only in its own second half
    const auto inTurn = [&](const std::function<void()>& call) {
      for (int turn = 0; turn < rank.ranks; ++turn, rank.barrier()) {
        if (turn != rank.id) continue;
        call();
        rank.wait();
      }
    };
    for (const epcclLayout_t layout : kLayouts) {
      Step step = splitStep(rank, layout, 32, layout);
      // Everything fits the agreed capacity, so a second half needs only its peers' first halves.
      inTurn([&] { step.dispatch.run(step.plan); });
      inTurn([&] { step.complete(); });
      inTurn([&] { step.combine.run(step.plan); });
      inTurn([&] { step.complete(); });
      step.check();
    }
  });
}

TEST_P(Split, TwoMicroBatchesOverlap) {
  run({.ranks = ranksOr(4), .splitTokens = 16, .splitRowBytes = 512}, [](Rank& rank) {
    for (int round = 0; round < repeats(30, 4); ++round) {
      rank.note(join({"round ", round}));
      Step a = splitStep(rank, kLayouts[round % 3], 16, 2 * round);
      Step b = splitStep(rank, epcclMasked, 5, 2 * round + 1);
      a.dispatch.run(a.plan);
      b.dispatch.run(b.plan);
      if (rank.id == round % rank.ranks) rank.lag(2);
      a.complete();
      a.combine.run(a.plan);
      b.complete();
      b.combine.run(b.plan);
      (round % 2 == 0 ? a : b).complete();
      (round % 2 == 0 ? b : a).complete();
      a.check();
      b.check();
    }
  });
}

TEST_P(Split, WhatExceedsTheCapacityMovesInComplete) {
  run({.ranks = ranksOr(2), .splitTokens = 4, .splitRowBytes = 16, .arenaBytes = 96 << 20}, [](Rank& rank) {
    // More records than a first half can announce, and more bytes than it can hold.
    Step many = splitStep(rank, epcclRankMajor, 9000, 1, 8);
    Step wide = splitStep(rank, epcclRankMajor, repeats(600, 3), 2, 8200);
    many.dispatch.run(many.plan);
    wide.dispatch.run(wide.plan);
    many.complete();
    wide.complete();
    many.combine.run(many.plan);
    wide.combine.run(wide.plan);
    many.complete();
    wide.complete();
    many.check();
    wide.check();
  });
}

TEST_P(Split, CallsBeyondTheDepthAreRefusedAndNothingIsLost) {
  run({.ranks = ranksOr(2)}, [](Rank& rank) {
    Step split = splitStep(rank, epcclMasked, 8, 1);
    Step whole(rank, randomRouting(smallShape(rank), {8}, 2));
    REQUIRE_ERROR(epcclComplete(split.plan, rank.stream), ncclInvalidUsage, "EPCCL_SPLIT");
    split.dispatch.run(split.plan);
    REQUIRE_ERROR(epcclCombine(split.plan, &split.combine.in, &split.combine.out, rank.stream),
                  ncclInvalidUsage, "epcclComplete");
    whole.dispatch.run(whole.plan);
    REQUIRE_ERROR(epcclCombine(whole.plan, &whole.combine.in, &whole.combine.out, rank.stream),
                  ncclInvalidUsage, "epcclComplete");
    split.complete();
    REQUIRE_ERROR(epcclComplete(split.plan, rank.stream), ncclInvalidUsage, "EPCCL_SPLIT");
    split.combine.run(split.plan);
    whole.combine.run(whole.plan);
    split.complete();
    split.check();
    whole.check();
  });
}

// ---- Weights that only the combine has. ----

constexpr int64_t kSmallAndLargePlans[] = {20, EPCCL_MAX_EXPERT_PLACES};

Step tokenWeightsStep(Rank& rank, epcclLayout_t layout, int64_t maxTokens, unsigned flags, uint64_t seed) {
  const reference::Shape shape = smallShape(rank, layout);
  rank.note(join({nameOf(layout), ", maxTokens ", maxTokens, ", seed ", seed}));
  return {rank,
          planShape(shape, maxTokens, 20 * int64_t{rank.ranks}),
          randomRouting(shape, {20, 0, 7}, seed),
          {.flags = flags},
          {.flags = (flags & EPCCL_SPLIT) | EPCCL_TOKEN_WEIGHTS},
          seed};
}

TEST_P(TokenWeights, ReplaceThoseOfTheDispatchAndCountAsNoRows) {
  run({.ranks = ranksOr(3)}, [](Rank& rank) {
    for (const int64_t maxTokens : kSmallAndLargePlans) {
      for (const epcclLayout_t layout : kLayouts) {
        Step step = tokenWeightsStep(rank, layout, maxTokens, EPCCL_WEIGHTED, layout);
        const RoutingPtr routing = randomRouting(smallShape(rank, layout), {20, 0, 7}, layout);
        const auto netRowsBefore = static_cast<int64_t>(rank.stats().netRows);
        step.runAndCheck();
        REQUIRE_EQ(rank.sumOverRanks(static_cast<int64_t>(rank.stats().netRows) - netRowsBefore),
                   2 * routing->netRows(rank.nodes));

        step.combine.load(routing, 77);
        step.combine.run(step.plan);
        step.check();
        step.combine.in.flags = EPCCL_WEIGHTED;
        REQUIRE_ERROR(epcclCombine(step.plan, &step.combine.in, &step.combine.out, rank.stream),
                      ncclInvalidUsage, "no weights");
        step.dispatch.load(routing, 78);
        step.combine.load(routing, 78);
        step.combine.in.flags = EPCCL_TOKEN_WEIGHTS;
        step.runAndCheck();
      }
    }
  });
}

TEST_P(TokenWeights, TwoSplitCallsAreInFlight) {
  run({.ranks = ranksOr(3), .splitTokens = 20, .splitRowBytes = 128}, [](Rank& rank) {
    for (int round = 0; round < 8; ++round) {
      Step a =
          tokenWeightsStep(rank, kLayouts[round % 3], kSmallAndLargePlans[round % 2], EPCCL_SPLIT, round);
      Step b =
          tokenWeightsStep(rank, epcclMasked, kSmallAndLargePlans[round / 2 % 2], EPCCL_SPLIT, 10 + round);
      a.dispatch.run(a.plan);
      b.dispatch.run(b.plan);
      a.complete();
      a.combine.run(a.plan);
      if (rank.id == round % rank.ranks) rank.lag(2);
      b.complete();
      b.combine.run(b.plan);
      (round < 4 ? a : b).complete();
      (round < 4 ? b : a).complete();
      a.check();
      b.check();
    }
  });
}

// ---- epcclMemAlloc. ----

TEST_P(SharedMemory, AnySubsetOfRanksCombinesInPlace) {
  run({.ranks = ranksOr(3)}, [](Rank& rank) {
    void* unused = nullptr;
    void* registered = nullptr;
    rank.quietly([&] {
      REQUIRE_OK(epcclMemAlloc(rank.comm, &unused, rank.id == 1 ? 0 : 100));
      REQUIRE_OK(epcclMemAlloc(rank.comm, &registered, (2 + rank.id) << 20));
    });
    REQUIRE_EQ(unused == nullptr, rank.id == 1);
    // Each rank overwrites its rows as soon as its call has ended, while the lagging one would still read
    // them.
    for (int round = 0; round < 16; ++round) {
      rank.note(join({"in place on ranks with a bit in ", round % 8}));
      CombineOptions combine{
          .flags = round >= 8 ? EPCCL_SPLIT : 0U, .hidden = repeats(2048, 256), .biases = {rank.id == 0}};
      if ((round >> rank.id & 1) != 0)
        combine.rowsAt = static_cast<std::byte*>(registered) + ptrdiff_t{4096} * rank.id;
      Step step(rank, randomRouting(smallShape(rank), {100, 70, round % 3}, round), {}, combine, round);
      step.dispatch.run(step.plan);
      if (rank.id == round % 2) rank.lag(3);
      step.combine.run(step.plan);
      if (round >= 8) {
        if (rank.id == round % 2) rank.lag(3);
        step.complete();
      }
      step.check();
    }
    rank.quietly([&] { REQUIRE_OK(epcclMemFree(rank.comm, registered)); });
    REQUIRE_ERROR(epcclMemFree(rank.comm, registered), ncclInvalidArgument, "epcclMemAlloc");
  });
}

// ---- Counters and host counts. ----

TEST_P(Counting, PeerRowsAreDistinctPairsWithOtherRanks) {
  run({.ranks = ranksOr(4)}, [](Rank& rank) {
    rank.nodes.direct = true;
    const auto peerRows = [&] { return static_cast<int64_t>(rank.stats().peerRows); };
    int64_t expected = peerRows();
    for (const epcclLayout_t layout : kLayouts) {
      const RoutingPtr routing = randomRouting(smallShape(rank, layout), {9, 0, 17, 4}, layout);
      Step step(rank, routing, {.hidden = 9000}, {.hidden = 9000});  // a row of several tiles counts once
      step.dispatch.run(step.plan);
      expected += routing->arrivals(rank.id).peerPairs;
      REQUIRE_EQ(peerRows(), expected);
      step.combine.run(step.plan);
      for (int peer = 0; peer < rank.ranks; ++peer) {
        const auto& offsets = routing->arrivals(peer).rankOffsets;
        if (peer != rank.id) expected += offsets[rank.id + 1] - offsets[rank.id];
      }
      REQUIRE_EQ(peerRows(), expected);
    }
  });
}

TEST_P(Counting, NetRowsAreDistinctPairsWithOtherNodes) {
  run({.ranks = ranksOr(4)}, [](Rank& rank) {
    const auto netRows = [&] { return rank.sumOverRanks(static_cast<int64_t>(rank.stats().netRows)); };
    int64_t expected = netRows();
    for (const epcclLayout_t layout : kLayouts) {
      const RoutingPtr routing = randomRouting(smallShape(rank, layout), {9, 0, 17, 4}, layout);
      Step step(rank, routing, {.hidden = 9000}, {.hidden = 9000});
      step.dispatch.run(step.plan);
      expected += routing->netRows(rank.nodes);
      REQUIRE_EQ(netRows(), expected);
      step.combine.run(step.plan);
      expected += routing->netRows(rank.nodes);
      REQUIRE_EQ(netRows(), expected);
    }
  });
}

TEST_P(Counting, WaitingTimesNameTheSlowRank) {
  run({.ranks = 4}, [](Rank& rank) {
    rank.nodes.direct = true;  // a slow relay holds up the ranks that it relays for too
    Step step(rank, randomRouting(smallShape(rank), {8}));
    rank.barrier();
    if (rank.id == 1) rank.lag(200);
    step.dispatch.run(step.plan);
    if (rank.id == 2) rank.lag(400);
    step.combine.run(step.plan);
    step.check();
    for (int peer = 0; peer < rank.ranks; ++peer) {
      if (rank.id != 1 && peer != 1)
        REQUIRE(step.dispatch.waitedFor(1) > step.dispatch.waitedFor(peer) + 1'000'000);
      if (rank.id != 2 && peer != 2)
        REQUIRE(step.combine.waitedFor(2) > step.combine.waitedFor(peer) + 1'000'000);
    }
  });
}

TEST_P(Counting, HostCountsAnswerOnlyTheirOwnCall) {
  run({.ranks = ranksOr(2)}, [](Rank& rank) {
    const reference::Shape shape = smallShape(rank, epcclExpertMajor);
    const Plan plan(rank, planShape(shape, 50));
    const Plan other(rank, planShape(shape, 50));
    Dispatch asked(rank, randomRouting(shape, {50}, 1),
                   {.flags = EPCCL_HOST_COUNTS, .routeOnly = true, .sms = 1});
    Dispatch unasked(rank, randomRouting(shape, {3}, 2), {.routeOnly = true, .sms = 1});
    Dispatch othersAsked(rank, randomRouting(shape, {20}, 3),
                         {.flags = EPCCL_HOST_COUNTS, .routeOnly = true, .sms = 1});
    int64_t demand = 0;
    REQUIRE_ERROR(epcclPlanWaitCounts(plan, &demand, nullptr, nullptr), ncclInvalidUsage,
                  "EPCCL_HOST_COUNTS");

    asked.run(plan);
    unasked.run(plan);
    for (int later = 0; later < 63; ++later) othersAsked.run(other);
    othersAsked.checkHostCounts(other);
    asked.checkHostCounts(plan);

    // The next answer takes the place of the first. Until the slow rank joins, the old one is still there.
    if (rank.id == 1) rank.lag(30);
    othersAsked.run(other);
    othersAsked.checkHostCounts(other);
    REQUIRE_ERROR(epcclPlanWaitCounts(plan, &demand, nullptr, nullptr), ncclInvalidUsage, "64");
    rank.wait();
  });
}

}  // namespace
}  // namespace epccl::test
