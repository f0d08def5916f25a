// Choosing replicas, and routing to them. replica_transfer_test.cc moves their tensors.
#include "support/balancing.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Balancing);
EPCCL_SUITE(BalancingFailures);
EPCCL_GPU_SUITE(BalancingGraphs);

using Crowd = EngineTest;  // which many_ranks_test.cc declares

using reference::Batch;
using reference::Random;
using reference::Replicas;

std::vector<Batch> skewedBatches(uint64_t seed, int ranks, int64_t tokens, int experts, int topk) {
  std::vector<Batch> batches;
  for (int rank = 0; rank < ranks; ++rank)
    batches.push_back(
        reference::makeBatch(seed, rank, tokens, experts, topk, reference::Distribution::kSkewed));
  return batches;
}

std::vector<Batch> allOn(int expert, int ranks, int64_t tokens) {
  return std::vector(ranks, Batch{tokens, std::vector<int64_t>(tokens, expert), std::vector(tokens, 1.0F)});
}

// Of any sizes, with unrouted slots, and anything from even to all on one expert.
std::vector<Batch> randomBatches(Random& random, const Replicas& replicas, int topk) {
  const auto hot = random.between(0, replicas.experts - 1);
  const double heat = random.pick({0.0, 0.0, 0.3, 1.0});
  const auto distribution =
      random.pick({reference::Distribution::kUniform, reference::Distribution::kSkewed});
  std::vector<Batch> batches;
  for (int rank = 0; rank < replicas.ranks; ++rank) {
    const int64_t tokens = random.pick<int64_t>({0, 1, 37, 200, 1500});
    batches.push_back(
        reference::makeBatch(random.next(), rank, tokens, replicas.experts, topk, distribution));
    for (int64_t& id : batches.back().ids) id = random.chance(0.05) ? -1 : random.chance(heat) ? hot : id;
  }
  return batches;
}

PlacingOptions ownOptions(const Rank& rank, uint64_t seed, const Batch& batch) {
  Random random(reference::mix({seed, static_cast<uint64_t>(rank.id)}));
  return {random.pick({ncclInt32, ncclInt64}), random.pick({0, 0, 1, 3}),
          random.chance(0.3) ? batch.tokens + 70 : -1};
}

std::vector<int> nodesOf(const Rank& rank) {
  return rank.nodes.nodeOfRank.empty() ? std::vector<int>(rank.ranks) : rank.nodes.nodeOfRank;
}

int64_t sumOf(const std::vector<int64_t>& loads) { return std::reduce(loads.begin(), loads.end()); }

int64_t changes(const Replicas& before, const Replicas& after) {
  return std::inner_product(before.table.begin(), before.table.end(), after.table.begin(), 0, std::plus(),
                            std::not_equal_to());
}

void balance(Rank& rank, Placing& call, const std::vector<Batch>& batches) {
  call.balance();
  rank.wait();
  call.checkBalance(batches);
}

void rebalance(Rank& rank, Placing& call, const std::vector<int64_t>& loads) {
  call.rebalance(loads);
  rank.wait();
  call.checkRebalance();
}

void reroute(Rank& rank, Placing& call, const std::vector<int>& nodes) {
  call.reroute();
  rank.wait();
  call.checkReroute(nodes);
}

void requireOnePlan(Rank& rank, const Placing& call) {
  requireSameOnAllRanks(rank, call.replicas.table);
  requireSameOnAllRanks(rank, call.replicas.quotas);
}

TEST_P(Balancing, RandomStepsArePlacedByOnePlanThatNeverDoesHarm) {
  run({.ranks = ranksOr(5)}, [](Rank& rank) {
    for (int seed = 0; seed < repeats(150, 12); ++seed) {
      rank.note(join({"seed ", seed}));
      Random random(seed);
      const Replicas given = randomReplicas(random, rank.ranks, 12 * rank.ranks, 4);
      const auto topk = static_cast<int>(random.between(1, 8));
      const std::vector<Batch> batches = randomBatches(random, given, topk);
      Placing call(rank, given, batches[rank.id], topk, ownOptions(rank, seed, batches[rank.id]));
      balance(rank, call, batches);
      requireOnePlan(rank, call);

      const Replicas& plan = call.replicas;
      std::vector<int64_t> before(rank.ranks);
      const std::vector<int64_t> loads = reference::loadsOf(plan.experts, batches);
      for (int expert = 0; expert < plan.experts; ++expert) {
        const int owner = plan.rankAt(plan.homeOf(expert));
        before[owner] += loads[expert];
        for (const int place : plan.placesOf(expert)) {
          REQUIRE(!rank.nodes.apart(owner, plan.rankAt(place)));
          REQUIRE(place == plan.homeOf(expert) || plan.quotas[place] > 0);
        }
      }
      REQUIRE(call.busiestQuota() <= std::ranges::max(before));
      if (rank.ranks <= 8)
        REQUIRE(static_cast<double>(call.busiestQuota()) <=
                1.03 * reference::leastBusiestLoad(plan, loads) + 3);
    }
  });
}

TEST_P(Balancing, SkewAndASingleExpertAreEvenedOutAndDispatched) {
  run({.ranks = 8, .nodes = "1"}, [](Rank& rank) {
    const auto step = [&](const Replicas& given, const std::vector<Batch>& batches, int topk) {
      Placing call(rank, given, batches[rank.id], topk);
      call.balance();
      rank.wait();
      const RoutingPtr routing =
          makeRouting({8, given.places(), topk, epcclExpertMajor}, call.checkBalance(batches));
      Step(rank, routing, {.hidden = 8}, {.hidden = 8}).runAndCheck();
      const std::vector<int32_t>& counts = routing->arrivals(rank.id).expertCounts;
      REQUIRE(std::reduce(counts.begin(), counts.end()) <=
              1.02 * static_cast<double>(batches[0].tokens) * topk);
    };
    step({8, 256, 4}, skewedBatches(1, 8, repeats(512, 64), 256, 8), 8);
    step({8, 20, 1}, allOn(13, 8, 100), 1);
  });
}

// Both engines must agree on it, as they share their arithmetic. The first of equal ranks or places is taken.
TEST_P(Balancing, TheManualsExample) {
  run({.ranks = 4, .nodes = "1"}, [](Rank& rank) {
    Batch batch{.tokens = 100};
    const int slots[] = {45, 10, 5, 5, 25, 5, 3, 2};
    for (int expert = 0; expert < 8; ++expert) batch.ids.insert(batch.ids.end(), slots[expert], expert);
    Placing call(rank, {4, 8, 1}, batch, 1);
    balance(rank, call, std::vector(4, batch));
    REQUIRE(call.replicas.table == (std::vector{4, 0, -1, 0}));
    REQUIRE(call.replicas.quotas == (std::vector{40, 40, 20, 20, 20, 60, 80, 20, 0, 12, 8, 80}));
  });
}

TEST_P(Balancing, TheMostPlacesFit) {
  run({.ranks = 4}, [](Rank& rank) {
    const Replicas given{4, EPCCL_MAX_EXPERTS - 12, 3};
    const std::vector<Batch> batches = skewedBatches(2, 4, 1100, given.experts, 4);
    Placing call(rank, given, batches[rank.id], 4);
    balance(rank, call, batches);
    rebalance(rank, call, reference::loadsOf(given.experts, {batches[rank.id]}));
    call.load(batches[rank.id]);
    reroute(rank, call, nodesOf(rank));
  });
}

TEST_P(Balancing, AGivenTableIsFollowedByQuotasOrEvenlyAndInTheOwnNode) {
  for (const char* nodes : {"1", "3+2"}) {
    run({.ranks = 5, .nodes = nodes}, [](Rank& rank) {
      for (int seed = 0; seed < repeats(100, 10); ++seed) {
        rank.note(join({"seed ", seed}));
        Random random(seed);
        Replicas given = randomReplicas(random, rank.ranks, 20, 3);
        const int64_t most = random.pick<int64_t>({0, 2, 1000, INT32_MAX});
        for (int place = 0; most != 0 && place < given.places(); ++place)
          given.quotas.push_back(static_cast<int32_t>(random.between(0, most)));
        const Batch batch = randomBatches(random, given, 3)[rank.id];
        Placing call(rank, given, batch, 3, ownOptions(rank, seed, batch));
        reroute(rank, call, nodesOf(rank));
      }
    });
  }
}

TEST_P(Balancing, AccumulatedLoadChangesFewEntriesAndCrossesNodes) {
  run({.ranks = 6, .nodes = "4+2"}, [](Rank& rank) {
    const int experts = 16 * rank.ranks;
    const std::vector<Batch> batches = skewedBatches(3, rank.ranks, 300, experts, 4);
    std::vector<int64_t> ours = reference::loadsOf(experts, {batches[rank.id]});
    Placing call(rank, {rank.ranks, experts, 3}, {}, 1);
    const auto changesFor = [&](int64_t scale) {
      const Replicas before = call.replicas;
      std::vector<int64_t> scaled = ours;
      for (int64_t& load : scaled) load *= scale;
      rebalance(rank, call, scaled);
      requireOnePlan(rank, call);
      const int64_t total = std::reduce(call.replicas.quotas.begin(), call.replicas.quotas.end(), int64_t{0});
      if (scale == 1) REQUIRE_EQ(total, rank.sumOverRanks(sumOf(ours)));
      REQUIRE(static_cast<double>(call.busiestQuota() * rank.ranks) <= 1.04 * static_cast<double>(total));
      return changes(before, call.replicas);
    };
    REQUIRE(changesFor(1) > 0);
    REQUIRE_EQ(changesFor(1), 0);
    REQUIRE_EQ(changesFor(int64_t{1} << 30), 0);
    for (int expert = 0; expert < experts; ++expert) ours[expert] += expert % 3 == 0 ? ours[expert] / 20 : 0;
    REQUIRE_EQ(changesFor(1), 0);

    // An expert without replicas gets more than a rank can take.
    int cold = 0;
    while (call.replicas.placesOf(cold).size() > 1) ++cold;
    ours[cold] += 1200 * 3 / 2 / rank.ranks;
    const int64_t changed = changesFor(1);
    rank.note(join({changed, " entries have changed"}));
    REQUIRE(changed >= 1 && changed <= 3);

    std::ranges::fill(ours, 0);
    ours[experts - 1] = 1000;
    REQUIRE(changesFor(1) < rank.ranks);
    REQUIRE_EQ(std::ssize(call.replicas.placesOf(experts - 1)), rank.ranks);
  });
}

TEST_P(Balancing, AnyTableIsRebalancedToNoWorseThanItWas) {
  run({.ranks = 5}, [](Rank& rank) {
    for (int seed = 0; seed < repeats(150, 10); ++seed) {
      rank.note(join({"seed ", seed}));
      Random random(seed);
      const Replicas given = randomReplicas(random, rank.ranks, 40, 3);
      const std::vector<Batch> batches = randomBatches(random, given, 4);
      const std::vector<int64_t> loads = reference::loadsOf(given.experts, batches);
      Placing call(rank, given, {}, 1);
      rebalance(rank, call, reference::loadsOf(given.experts, {batches[rank.id]}));
      requireOnePlan(rank, call);
      for (int expert = 0; expert < given.experts; ++expert) {
        int64_t sum = 0;
        for (const int place : call.replicas.placesOf(expert)) sum += call.replicas.quotas[place];
        REQUIRE_EQ(sum, loads[expert]);
      }
      for (const Replicas* table : {&given, const_cast<const Replicas*>(&call.replicas)})
        REQUIRE(static_cast<double>(call.busiestQuota()) <=
                1.04 * reference::leastBusiestLoad(*table, loads) + 3);
    }
  });
}

// More ranks than a warp has lanes, and more nodes than a block has warps.
TEST_P(Crowd, IsBalancedWithinAndAcrossNodes) {
  run({.ranks = 36,
       .slowHost = true,
       .environment = {{"EPCCL_LINK_RING_BYTES", "1"}, {"EPCCL_TRANSPORT", "tcp"}},
       .arenaBytes = 2 << 20,
       .nodes = "18x2"},
      [](Rank& rank) {
        const std::vector<Batch> batches = skewedBatches(7, 36, 30, 100, 4);
        Placing call(rank, {36, 100, 2}, batches[rank.id], 4);
        balance(rank, call, batches);
        requireOnePlan(rank, call);
        const int64_t withinNodes = call.busiestQuota();
        rebalance(rank, call, reference::loadsOf(100, {batches[rank.id]}));
        REQUIRE(withinNodes > 2 * 120 && call.busiestQuota() <= 125);
        call.load(batches[rank.id]);
        reroute(rank, call, nodesOf(rank));
      });
}

TEST_P(BalancingGraphs, ReplaysFollowTheIdsAndTheTable) {
  run({.ranks = 3}, [](Rank& rank) {
    const Replicas given{3, 12, 2};
    Placing planned(rank, given, {}, 2, {.tokenRoom = 1500});
    Placing followed(rank, given, {}, 2, {.tokenRoom = 1500});
    std::optional<Graph> graph;
    rank.quietly([&] {
      graph.emplace(rank.stream, [&] {
        planned.balance();
        followed.reroute();
      });
    });
    for (int round = 0; round < 4; ++round) {
      const std::vector<Batch> batches =
          round == 2 ? skewedBatches(0, 3, 0, 12, 2) : skewedBatches(round, 3, 1500 - 400 * round, 12, 2);
      followed.replicas.table = planned.replicas.table;
      for (Placing* call : {&planned, &followed}) call->load(batches[rank.id]);
      graph->launch(rank.stream);
      rank.wait();
      planned.checkBalance(batches);
      followed.checkReroute(nodesOf(rank));
    }
  });
}

TEST_P(BalancingFailures, RowsGoRoundALostRankWhereverThereIsAReplica) {
  for (const char* nodes : {"1", "2+2"}) {
    run({.ranks = 4, .nodes = nodes, .masking = true}, [](Rank& rank) {
      if (rank.id == 1) return;
      REQUIRE_OK(epcclCommSetMask(rank.comm, 1, 1, rank.stream));
      Replicas given{4, 8, 2};
      given.table = {2, -1, 0, 7, -1, -1, 0, 2};  // rank 1 owns 2 and 3
      std::vector<Batch> batches = skewedBatches(4, 4, 300, 8, 2);
      batches[1] = {};
      std::vector<int> live = nodesOf(rank);
      live[1] = -1;
      Placing call(rank, given, batches[rank.id], 2);
      reroute(rank, call, live);

      const auto checkPlan = [&] {
        const Replicas& plan = call.replicas;
        REQUIRE(plan.placesOf(2) == given.placesOf(2) && plan.placesOf(3).size() == 1);
        REQUIRE(plan.quotas[plan.homeOf(2)] == 0 && plan.table[2] == -1 && plan.table[3] == -1);
      };
      call.load(batches[rank.id]);
      balance(rank, call, batches);
      checkPlan();
      rebalance(rank, call, reference::loadsOf(8, {batches[rank.id]}));
      checkPlan();
      call.load(batches[rank.id]);
      reroute(rank, call, live);
    });
  }
}

// Each is reported by every call that reads it, which goes on as if it were `mended`.
TEST_P(BalancingFailures, BadTablesAreReportedAndOverrunNothing) {
  struct Damage {
    std::string_view words;
    std::function<void(Replicas&, Batch&, int32_t value)> set;
    int32_t bad;
    int32_t mended = -1;
    bool isReadByBalance = true;
  };
  const auto owner = [](Replicas& replicas, Batch&, int32_t value) { replicas.placement[4] = value; };
  const auto entry = [](Replicas& replicas, Batch&, int32_t value) { replicas.table[2] = value; };
  const auto id = [](Replicas&, Batch& batch, int32_t value) { batch.ids[5] = value; };
  const auto quota = [](Replicas& replicas, Batch&, int32_t value) { replicas.quotas[2] = value; };
  const Damage damages[] = {{"placement[4] is 6", owner, 6},
                            {"placement[4] is 2147483647", owner, INT32_MAX},
                            {"no place", owner, -1},
                            {"two experts in one place", owner, 3},
                            {"table[2] is 6", entry, 6, -1, false},
                            {"table[2] is -2", entry, -2, -1, false},
                            {"quotas[2] is -9", quota, -9, 0, false},
                            {"ids[5] is 6", id, 6}};
  run({.ranks = 3}, [&](Rank& rank) {
    for (const Damage& damage : damages) {
      rank.note(std::string(damage.words));
      for (const bool plans : {false, true}) {
        if (plans && !damage.isReadByBalance) continue;
        Replicas given{3, 6, 1, 2, {5, 0, 3, 1, 2, 4}, {0, 4, 1}, std::vector(9, 1)};
        Batch batch = skewedBatches(5, 1, 50, 6, 2).front();
        damage.set(given, batch, damage.bad);
        Placing call(rank, given, batch, 2);
        rank.expectReport(ncclInvalidArgument, {damage.words},
                          [&] { plans ? call.balance() : call.reroute(); });
        damage.set(call.replicas, batch, damage.mended);
        plans ? static_cast<void>(call.checkBalance(std::vector(3, batch)))
              : call.checkReroute(nodesOf(rank));
      }
    }
  });
}

TEST_P(BalancingFailures, RebalancingReportsBadLoadsAndMendsTablesThatDiffer) {
  run({.ranks = 3}, [](Rank& rank) {
    Placing call(rank, {3, 6, 1}, {}, 1);
    for (const int64_t bad : {int64_t{-1}, INT64_MAX}) {
      rank.expectReport(ncclInvalidArgument, {"load[1]"}, [&] { call.rebalance({90, bad, 0, 0, 0, 0}); });
      call.checkRebalance();
    }
    call.replicas.table = {5, -1, rank.id};
    rank.expectReport(ncclInvalidArgument, {"another table"}, [&] { call.rebalance({90, 0, 0, 0, 0, 0}); });
    call.checkRebalance();
    REQUIRE(call.replicas.table == (std::vector{-1, 0, 0}));
  });
}

TEST_P(BalancingFailures, BadArgumentsAreNamed) {
  run({.ranks = 1}, [](Rank& rank) {
    const std::vector<Batch> batches = skewedBatches(6, 1, 9, 4, 2);
    Placing call(rank, {1, 4, 1}, batches.front(), 2);
    const auto refuse = [&](const char* name, auto change) {
      epcclReplicas_t in = call.in;
      epcclSlots_t slots = call.slots;
      change(in, slots);
      REQUIRE_ERROR(epcclBalance(&in, &slots, rank.comm, rank.stream), ncclInvalidArgument, name);
      REQUIRE_ERROR(epcclReroute(&in, &slots, rank.comm, rank.stream), ncclInvalidArgument, name);
    };
    refuse("replicas->size", [](auto& in, auto&) { in.size = 0; });
    refuse("replicas->experts", [](auto& in, auto&) { in.experts = 0; });
    refuse("replicas->localExperts", [](auto& in, auto&) { in.localExperts = 3; });
    refuse("replicas->spares", [](auto& in, auto&) { in.spares = EPCCL_MAX_EXPERTS - 3; });
    refuse("replicas->table", [](auto& in, auto&) { in.table = nullptr; });
    refuse("slots->topk", [](auto&, auto& slots) { slots.topk = 0; });
    refuse("slots->tokens", [](auto&, auto& slots) { slots.tokens = 1 << 25; });
    refuse("slots->idType", [](auto&, auto& slots) { slots.idType = ncclFloat32; });
    refuse("slots->places", [](auto&, auto& slots) { slots.places = nullptr; });
    refuse("overlap", [](auto&, auto& slots) { slots.ids = slots.places; });
    REQUIRE_ERROR(epcclRebalance(&call.in, nullptr, rank.comm, rank.stream), ncclInvalidArgument, "load");
    balance(rank, call, batches);
  });
}

TEST_P(BalancingFailures, RanksThatDisagreeAreTold) {
  run({.ranks = 2}, [](Rank& rank) {
    Placing call(rank, {2, 4, 1 + rank.id}, {}, 1);
    rank.expectReport(ncclInvalidUsage, {"disagrees", "spares"}, [&] { call.balance(); });
  });
  run({.ranks = 2}, [](Rank& rank) {
    Placing call(rank, {2, 4, 1}, {}, 1);
    rank.expectReport(ncclInvalidUsage, {"epcclBalance", "epcclRebalance"}, [&] {
      rank.id == 0 ? call.balance() : call.rebalance({0, 0, 0, 0});
    });
  });
}

}  // namespace
}  // namespace epccl::test
