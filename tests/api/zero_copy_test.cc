// Dispatch into epcclMemAlloc memory. property_test.cc varies the rest.
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(ZeroCopy);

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

bool wasZeroCopy(Rank& rank) { return std::string_view(rank.stats().kernel) == "zero_copy_dispatch"; }

TEST_P(ZeroCopy, AnySubsetOfRanksMayBeRegisteredAndARowCrossesALinkOnce) {
  run(kWorld, [](Rank& rank) {
    const std::span memory = allocate(rank);
    uint64_t peerRows = 0;
    for (int round = 0; round < 24; round += repeats(1, 2)) {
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
