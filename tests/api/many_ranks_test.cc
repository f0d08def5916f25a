// More ranks than share one GPU, and more than a warp has lanes, where a kernel's loops over peers take
// several rounds.
#include "support/all_to_all.h"
#include "support/masking.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(ManyRanks);
EPCCL_GPU_SUITE(Crowd);  // nodes.cmake runs every case on that many CPU ranks

// A plan of 448 experts, 16 ranks and 2048 tokens, which would take 35 GiB with a buffer for each expert.
TEST_P(ManyRanks, MemoryDoesNotGrowWithExperts) {
  run({.ranks = 16, .arenaBytes = 4 << 20}, [](Rank& rank) {
    epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
    REQUIRE_OK(epcclCommGetInfo(rank.comm, &info));
    const epcclShape_t shape = planShape({16, 448, 8, epcclExpertMajor}, 2048);
    size_t planBytes = 0;
    int64_t capacity = 0;
    REQUIRE_OK(epcclPlanGetSizes(rank.comm, &shape, &planBytes, &capacity));
    REQUIRE(info.workspaceBytes + planBytes <= 64 << 20);
    REQUIRE_EQ(capacity, int64_t{16} * 2048 * 8);
  });
}

std::function<void(Rank&)> oneStepOf(const RoutingPtr& routing, int64_t hidden) {
  return [=](Rank& rank) {
    Step(rank, routing, {.flags = EPCCL_WEIGHTED, .hidden = hidden},
         {.flags = EPCCL_WEIGHTED, .hidden = hidden})
        .runAndCheck();
  };
}

TEST_P(ManyRanks, ExpertsNeedNotDivideEvenly) {
  run({.ranks = 24, .arenaBytes = 4 << 20},
      oneStepOf(randomRouting({24, 128, 6, epcclExpertMajor}, {9, 0, 30}), 64));
  run({.ranks = 9, .arenaBytes = 4 << 20}, oneStepOf(randomRouting({9, 5, 2, epcclMasked}, {9}), 64));
}

// Every buffer and plan lies between guard bytes.
TEST_P(ManyRanks, OnUnequalNodesAndOnMoreThanAWarpHasLanes) {
  const std::pair<int, const char*> clusters[] = {{8, "3+5"}, {9, "9x1"}, {17, "17x1"}, {33, "33x1"}};
  for (const auto& [ranks, nodes] : std::span(clusters, repeats(4, 2))) {
    run({.ranks = ranks,
         .environment = {{"EPCCL_LINK_RING_BYTES", "64K"}, {"EPCCL_TRANSPORT", "tcp"}},
         .arenaBytes = 4 << 20,
         .nodes = nodes},
        [](Rank& rank) {
          Step(rank, randomRouting({rank.ranks, 70, 6, epcclExpertMajor}, {30, 0, 7})).runAndCheck();
        });
  }
}

TEST_P(ManyRanks, SeventyTwoRanksWithWideRows) {
  run({.ranks = 72, .arenaBytes = 4 << 20},
      oneStepOf(randomRouting({72, 576, 8, epcclRankMajor}, {2, 1}), repeats(7168, 128)));
}

// Rings of a few records, so that every rank also waits for credits.
World crowd(int ranks, const char* nodes) {
  return {
      .ranks = ranks,
      .slowHost = true,
      .environment = {{"EPCCL_RING_BYTES", "1"}, {"EPCCL_LINK_RING_BYTES", "1"}, {"EPCCL_TRANSPORT", "tcp"}},
      .arenaBytes = 2 << 20,
      .nodes = nodes};
}

// The last rank has the most tokens, so the last round of peers has the most to do.
RoutingPtr routingOfCrowd(const Rank& rank, int topk, epcclLayout_t layout) {
  std::vector<int64_t> tokens(rank.ranks);
  for (int peer = 0; peer < rank.ranks; ++peer) tokens[peer] = peer % 3;
  tokens.back() = 12;
  return randomRouting({rank.ranks, 2 * rank.ranks, topk, layout}, tokens, topk);
}

void exchangeWithAll(Rank& rank, int silentRank = -1) {
  rank.note("all-to-all");
  AllToAll exchange(rank, [](int from, int to) { return (from + 2 * to) % 5 * 37; },
                    {.silentRank = silentRank});
  exchange.run();
  rank.wait();
  exchange.check();
}

void everyOperation(Rank& rank) {
  void* registered = nullptr;
  rank.quietly([&] { REQUIRE_OK(epcclMemAlloc(rank.comm, &registered, 1 << 20)); });
  const int sms = std::min(1 + rank.id % 2, rank.config.sms);

  rank.note("the most slots, with weights and their gradients");
  Step(rank, routingOfCrowd(rank, EPCCL_MAX_TOPK, epcclExpertMajor), {.flags = EPCCL_WEIGHTED, .sms = sms},
       {.flags = EPCCL_WEIGHTED | EPCCL_WEIGHT_GRADS, .sms = sms})
      .runAndCheck();

  rank.note("in place on two ranks of three");
  Step(rank, routingOfCrowd(rank, 33, epcclRankMajor), {.sms = sms},
       {.sms = sms, .rowsAt = rank.id % 3 == 0 ? nullptr : registered})
      .runAndCheck();

  rank.note("FP8 and split, by the direct path");
  rank.nodes.direct = true;
  Step(rank, routingOfCrowd(rank, 8, epcclMasked),
       {.flags = EPCCL_SPLIT, .hidden = 128, .quantize = epcclQuantizeFp8Per128, .sms = sms},
       {.flags = EPCCL_SPLIT | EPCCL_TOKEN_WEIGHTS, .sms = sms})
      .runAndCheck();

  exchangeWithAll(rank);
}

TEST_P(Crowd, EveryOperationOnOneNode) { run(crowd(72, "1"), everyOperation); }

TEST_P(Crowd, SmallBatchesArePushedOrStagedInOneShot) {
  run({.ranks = 40, .slowHost = true, .arenaBytes = 2 << 20, .nodes = "1"}, [](Rank& rank) {
    for (const int64_t largest : {2, 60}) {
      std::vector<int64_t> tokens(rank.ranks, 1);
      tokens.back() = largest;
      Step(rank, randomRouting({rank.ranks, 2 * rank.ranks, 8, epcclMasked}, tokens),
           {.sms = 1, .omitted = kOmitWaits},
           {.flags = EPCCL_TOKEN_WEIGHTS, .sms = 1, .omitOptionalOutputs = true})
          .runAndCheck();
      REQUIRE(std::string_view(rank.stats().kernel) ==
              (tokens[rank.id] < 60 ? "push_combine_general" : "one_shot_combine_general"));
    }
  });
}

// A relay sums for more ranks than two warps have lanes.
TEST_P(Crowd, EveryOperationOnALargeNodeAndASmallOne) { run(crowd(72, "70+2"), everyOperation); }

TEST_P(Crowd, EveryOperationOnMoreNodesThanAWarpHasLanes) { run(crowd(34, "34x1"), everyOperation); }

TEST_P(Crowd, ARankBeyondTheFirstWarpIsMasked) {
  constexpr int kMasked = 33;
  for (const char* nodes : {"1", "2x18"}) {
    World world = crowd(36, nodes);
    world.masking = true;
    run(world, [](Rank& rank) {
      const RoutingPtr routing = routingOfCrowd(rank, 33, epcclExpertMajor);
      if (rank.id != kMasked) {
        REQUIRE_OK(epcclCommSetMask(rank.comm, kMasked, 1, rank.stream));
        Step(rank, without(*routing, kMasked), {.flags = EPCCL_WEIGHTED}, {.flags = EPCCL_WEIGHTED})
            .runAndCheck();
        exchangeWithAll(rank, kMasked);
        std::vector<int32_t> expected(rank.ranks);
        expected[kMasked] = 1;
        REQUIRE(maskOf(rank) == expected);
      }
      rank.barrier();
      if (rank.id != kMasked) return;
      Step step(rank, routing);
      rank.expectReport(ncclRemoteError, {"evicted"}, [&] { step.run(); });
    });
  }
}

}  // namespace
}  // namespace epccl::test
