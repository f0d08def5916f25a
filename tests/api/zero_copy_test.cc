// Dispatch into epcclMemAlloc memory, and combine from there in the expert layouts. property_test.cc varies
// the rest.
#include <optional>

#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(ZeroCopy);
using Crowd = EngineTest;  // many_ranks_test.cc instantiates it

constexpr size_t kBytes = 4 << 20;
const World kWorld{.ranks = 3, .environment = {{"EPCCL_RING_BYTES", "16K"}}};  // so that no batch is small

std::span<std::byte> allocate(Rank& rank, size_t bytes = kBytes) {
  void* memory = nullptr;
  rank.quietly([&] { REQUIRE_OK(epcclMemAlloc(rank.comm, &memory, bytes)); });
  return {static_cast<std::byte*>(memory), bytes};
}

RoutingPtr routingOf(const Rank& rank, epcclLayout_t layout, uint64_t seed,
                     const std::vector<int64_t>& capacities = {}) {
  return randomRouting({rank.ranks, 4 * rank.ranks, 3, layout}, {150, 131}, seed, capacities);
}

// A combine is zero-copy from top-4 on.
RoutingPtr topFourOf(const Rank& rank, epcclLayout_t layout, uint64_t seed,
                     const std::vector<int64_t>& capacities = {}) {
  return randomRouting({rank.ranks, 4 * rank.ranks, 4, layout}, {90, 71}, seed, capacities);
}

bool wasZeroCopy(Rank& rank) { return std::string_view(rank.stats().kernel) == "zero_copy_dispatch"; }

TEST_P(ZeroCopy, AnySubsetOfRanksMayBeRegisteredAndARowCrossesALinkOnce) {
  run(kWorld, [](Rank& rank) {
    const std::span memory = allocate(rank);
    uint64_t peerRows = 0;
    for (int round = 23; round >= 0; round -= repeats(1, 2)) {
      rank.note(join({"round ", round}));
      const bool isRegistered = ((round / 3) >> rank.id & 1) != 0;
      const RoutingPtr routing = routingOf(rank, kLayouts[round % 3], round);
      const DispatchOptions options{.sms = 2, .place = memory.first(isRegistered ? kBytes : 0)};
      Step step(rank, routing, options, {}, round);
      step.dispatch.run(step.plan);
      REQUIRE_EQ(wasZeroCopy(rank), isRegistered && rank.onGpu);
      REQUIRE_EQ(rank.stats().peerRows - peerRows,
                 static_cast<uint64_t>(routing->arrivals(rank.id).peerPairs));
      step.combine.run(step.plan);
      step.check();
      peerRows = rank.stats().peerRows;
    }
  });
}

// The owner refills its output between calls, and is late for each.
TEST_P(ZeroCopy, PeersWriteOnlyDuringTheOwnersCall) {
  run(kWorld, [](Rank& rank) {
    const std::span memory = allocate(rank);
    for (int round = 0; round < 6; ++round) {
      Step step(rank, routingOf(rank, kLayouts[round % 3], round), {.sms = 2, .place = memory}, {}, round);
      if (rank.id == round % rank.ranks) {
        rank.lag(20);
        step.dispatch.block().download();
        step.dispatch.block().verify("waiting");
      }
      step.dispatch.run(step.plan);
      rank.wait();
      step.dispatch.check();
    }
  });
}

TEST_P(ZeroCopy, AnOutputThatIsTooSmallIsNotOverrun) {
  run(kWorld, [](Rank& rank) {
    const std::span memory = allocate(rank);
    for (const epcclLayout_t layout : kLayouts) {
      Step(rank, routingOf(rank, layout, 1, {500, 7, 500}),
           {.flags = EPCCL_DROP_OVERFLOW, .sms = 2, .place = memory})
          .runAndCheck();
    }
  });
}

// The peers' addresses of the output change with a suspension, and with a new allocation.
TEST_P(ZeroCopy, AGraphReplaysWithNewIdsAlsoAfterASuspension) {
  World world = kWorld;
  world.slowHost = true;
  run(world, [](Rank& rank) {
    for (const epcclLayout_t layout : {epcclRankMajor, epcclExpertMajor}) {
      const std::span memory = allocate(rank);
      {
        const RoutingPtr routing = routingOf(rank, layout, 0, {1400});
        Step step(rank, planShape(routing->shape(), 150), routing, {.sms = 2, .place = memory});
        std::optional<Graph> graph;
        rank.quietly([&] {
          if (rank.onGpu) graph.emplace(rank.stream, [&] { step.dispatch.run(step.plan); });
        });
        REQUIRE_EQ(wasZeroCopy(rank), rank.onGpu);
        for (uint64_t replay = 1; replay <= 3; ++replay) {
          if (replay == 3) {
            REQUIRE_OK(epcclCommSuspend(rank.comm, rank.stream));
            REQUIRE_OK(epcclCommResume(rank.comm));
          }
          step.load(routingOf(rank, layout, replay, {1400}), replay);
          graph ? graph->launch(rank.stream) : step.dispatch.run(step.plan);
          step.combine.run(step.plan);
          step.check();
        }
      }
      rank.quietly([&] { REQUIRE_OK(epcclMemFree(rank.comm, memory.data())); });
    }
  });
}

TEST_P(ZeroCopy, MayComeBetweenTheHalvesOfASplitCall) {
  run(kWorld, [](Rank& rank) {
    Step whole(rank, routingOf(rank, epcclRankMajor, 1), {.sms = 2, .place = allocate(rank)});
    Step split(rank, routingOf(rank, epcclExpertMajor, 2), {.flags = EPCCL_SPLIT, .sms = 2});
    split.dispatch.run(split.plan);
    whole.dispatch.run(whole.plan);
    REQUIRE_EQ(wasZeroCopy(rank), rank.onGpu);
    split.complete();
    rank.wait();
    whole.dispatch.check();
    split.dispatch.check();
  });
}

TEST_P(Crowd, RowsGoStraightIntoTheRegisteredOutputsOfMoreRanksThanAWarpHasLanes) {
  const World world{.ranks = 34,
                    .slowHost = true,
                    .environment = {{"EPCCL_PHASED_KERNELS", "0"}},
                    .arenaBytes = 2 << 20,
                    .nodes = "1"};
  run(world, [](Rank& rank) {
    const std::span memory = allocate(rank, 1 << 20);
    Step step(rank, randomRouting({rank.ranks, 2 * rank.ranks, 4, epcclExpertMajor}, {5, 2}),
              {.sms = 1, .place = memory.first(1 << 19)}, {.sms = 1, .rowsAt = &memory[1 << 19]});
    step.dispatch.run(step.plan);
    REQUIRE(wasZeroCopy(rank));
    step.combine.run(step.plan);
    step.check();
  });
}

// Only rows that are read in place cross a link for each slot.
TEST_P(ZeroCopy, ExpertsRowsAreReadInPlaceIfAllRanksHaveThemRegistered) {
  run(kWorld, [](Rank& rank) {
    const std::span memory = allocate(rank);
    for (int round = 0; round < 6; ++round) {
      rank.note(join({"round ", round}));
      const bool byAll = round < 4;
      const bool isRegistered = byAll || rank.id != round - 4;
      const unsigned weighted = round / 2 != 1 ? EPCCL_WEIGHTED : 0;
      const RoutingPtr routing = topFourOf(rank, kLayouts[1 + round % 2], round);
      Step step(rank, routing, {.flags = weighted},
                {.flags = weighted,
                 .type = round == 3 ? ncclFloat32 : ncclBfloat16,
                 .hidden = round == 0 ? 1032 : 64,
                 .extremeValues = true,
                 .sms = 2,
                 .rowsAt = isRegistered ? memory.data() : nullptr},
                round);
      step.dispatch.run(step.plan);
      const uint64_t before = rank.stats().peerRows;
      step.combine.run(step.plan);
      const epcclCommStats_t stats = rank.stats();
      REQUIRE_EQ(std::string_view(stats.kernel) == "zero_copy_combine", isRegistered && rank.onGpu);
      const int64_t crossed = rank.sumOverRanks(static_cast<int64_t>(stats.peerRows - before));
      REQUIRE_EQ(crossed > rank.sumOverRanks(routing->arrivals(rank.id).peerPairs), byAll && rank.onGpu);
      step.check();
    }
  });
}

TEST_P(ZeroCopy, RowsThatWereDroppedCountAsZerosInPlace) {
  run(kWorld, [](Rank& rank) {
    const std::span memory = allocate(rank);
    for (const epcclLayout_t layout : {epcclExpertMajor, epcclMasked}) {
      Step(rank, topFourOf(rank, layout, 1, {40, 7, 9}), {.flags = EPCCL_DROP_OVERFLOW | EPCCL_WEIGHTED},
           {.flags = EPCCL_WEIGHTED, .extremeValues = true, .sms = 2, .rowsAt = memory.data()})
          .runAndCheck();
      REQUIRE_EQ(std::string_view(rank.stats().kernel) == "zero_copy_combine", rank.onGpu);
    }
  });
}

TEST_P(ZeroCopy, WithMaskingRowsAreStaged) {
  World world = kWorld;
  world.masking = true;
  run(world, [](Rank& rank) {
    Step step(rank, routingOf(rank, epcclRankMajor, 1), {.place = allocate(rank)});
    step.dispatch.run(step.plan);
    REQUIRE(!wasZeroCopy(rank));
    step.dispatch.check();
  });
}

}  // namespace
}  // namespace epccl::test
