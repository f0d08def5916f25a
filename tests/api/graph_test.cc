// Streams and graphs, which only the GPU engine has.
#include <cmath>
#include <deque>
#include <numeric>
#include <optional>

#include "support/all_to_all.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_GPU_SUITE(Streams);
EPCCL_GPU_SUITE(Graphs);

Graph capture(Rank& rank, const std::function<void()>& calls) {
  std::optional<Graph> graph;
  rank.quietly([&] { graph.emplace(rank.stream, calls); });
  return *graph;
}

TEST_P(Streams, InputsAreReadOnlyWhenTheStreamReachesTheCall) {
  run({.ranks = 2}, [](Rank& rank) {
    const reference::Shape shape{2, 8, 2};
    Step step(rank, planShape(shape, 30), randomRouting(shape, {30}, 1, {60}));
    // Scramble the memory, and let the stream put the inputs back after the calls have been made.
    for (Block* block : {&step.dispatch.block(), &step.combine.block()}) block->poisonMemory();
    if (rank.id == 0) holdUp(rank.stream, 30);
    for (Block* block : {&step.dispatch.block(), &step.combine.block()}) block->uploadInOrder(rank.stream);
    step.runAndCheck();
  });
}

TEST_P(Streams, EagerCallsAreChainedAcrossStreams) {
  run({.ranks = 2}, [](Rank& rank) {
    rank.quietly([&] { rank.engine.stream(2); });
    for (int round = 0; round < 6; ++round) {
      rank.note(join({"round ", round}));
      Step first(rank, randomRouting({2, 8, 2}, {200}, round), {}, {}, round);
      Step second(rank, randomRouting({2, 8, 2, epcclMasked}, {3}, round), {}, {}, round + 10);
      const auto stream = [&](int call) { return rank.engine.stream((round + call * (1 + rank.id)) % 3); };
      if (rank.id == round % 2) holdUp(stream(0), 10);  // the later calls could start first
      first.dispatch.run(first.plan, stream(0));
      second.dispatch.run(second.plan, stream(1));
      first.combine.run(first.plan, stream(2));
      second.combine.run(second.plan, stream(3));
      first.check();
      second.check();
    }
  });
}

TEST_P(Streams, ProgressNeedsOnlyTheSmBudget) {
  run({.ranks = 2}, [](Rank& rank) {
    std::shared_ptr<epcclComm> other;
    rank.quietly([&] {
      rank.engine.stream(1);
      epcclComm_t created = nullptr;
      REQUIRE_OK(epcclCommInitRank(&created, rank.ranks, rank.newId(), rank.id, nullptr, &rank.config));
      other.reset(created, epcclCommDestroy);
    });
    Block block(rank.engine);
    Buffer& counts = block.add("sendCounts", ncclInt64, 2);
    block.reset();
    counts.fill(0);
    block.upload();
    const auto join = [&] {
      REQUIRE_OK(epcclAllToAllv(nullptr, 0, counts.address<int64_t>(), nullptr, 0, nullptr, ncclUint8,
                                other.get(), rank.engine.stream(1)));
    };

    // Rank 0's kernel on the other communicator waits for as long as this step runs.
    Step step(rank, randomRouting({2, 8, 2}, {100}));
    if (rank.id == 0) join();
    step.run();
    while (!isIdle(rank.stream)) rank.lag(1);
    if (rank.id == 0) REQUIRE(!isIdle(rank.engine.stream(1)));
    rank.barrier();
    if (rank.id == 1) join();
    step.check();
    rank.quietly([&] { other.reset(); });
  });
}

TEST_P(Graphs, ReplayWithNewIdsAndTokenCounts) {
  run({.ranks = ranksOr(3), .splitTokens = 16, .splitRowBytes = 1024}, [](Rank& rank) {
    for (int variant = 0; variant < 6; ++variant) {
      const reference::Shape shape{.ranks = rank.ranks,
                                   .experts = 12,
                                   .topk = 3,
                                   .layout = kLayouts[variant % 3],
                                   .alignment = variant == 1 ? 8 : 1};
      const epcclShape_t planned = planShape(shape, 40);
      int64_t capacity = 0;
      REQUIRE_OK(epcclPlanGetSizes(rank.comm, &planned, nullptr, &capacity));
      // The later variants route by a call of their own, split the others, and have little room.
      const bool plain = variant < 3;
      const unsigned flags = plain ? EPCCL_WEIGHTED : EPCCL_WEIGHTED | EPCCL_SPLIT;
      if (!plain) capacity = 20;
      Step step(rank, planned, randomRouting(shape, {40}, 0, {capacity}),
                {.flags = flags | EPCCL_DROP_OVERFLOW,
                 .hidden = 512,
                 .quantize = epcclQuantizeFp8Per128,
                 .tokenRoom = 40},
                {.flags = flags, .hidden = 512, .tokenRoom = 40});
      const Graph graph = capture(rank, [&] {
        if (!plain) {
          epcclDispatchIn_t route = step.dispatch.in;
          route.flags = 0;
          REQUIRE_OK(epcclRoute(step.plan, &route, nullptr, rank.stream));
          step.dispatch.in.flags |= EPCCL_REUSE_ROUTING;
        }
        step.run();
      });
      int replay = 0;
      for (const std::vector<int64_t>& tokens : {std::vector<int64_t>{40}, {1, 2, 4}, {0}, {0, 39, 17}}) {
        rank.note(join({"variant ", variant, ", replay ", ++replay}));
        step.load(randomRouting(shape, tokens, replay, {capacity}), replay);
        graph.launch(rank.stream);
        step.check();
      }
    }
  });
}

TEST_P(Graphs, ReplayWithNewTokenWeights) {
  run({.ranks = ranksOr(3)}, [](Rank& rank) {
    for (int variant = 0; variant < 4; ++variant) {
      const reference::Shape shape{rank.ranks, 12, 3, kLayouts[(variant + 2) % 3]};
      const int64_t maxTokens = variant % 2 == 0 ? 10 : EPCCL_MAX_EXPERT_PLACES;
      const int64_t capacity = 30 * int64_t{rank.ranks};
      const unsigned split = variant < 2 ? 0 : EPCCL_SPLIT;
      Step step(rank, planShape(shape, maxTokens, capacity), randomRouting(shape, {10}, 0, {capacity}),
                {.flags = split, .tokenRoom = 10}, {.flags = split | EPCCL_TOKEN_WEIGHTS, .tokenRoom = 10});
      const Graph graph = capture(rank, [&] { step.run(); });
      for (int replay = 1; replay <= 3; ++replay) {
        rank.note(join({"variant ", variant, ", replay ", replay}));
        step.load(randomRouting(shape, {10, replay - 1}, replay, {capacity}), replay);
        graph.launch(rank.stream);
        step.check();
      }
    }
  });
}

TEST_P(Graphs, AllToAllvReplaysWithNewCounts) {
  run({.ranks = ranksOr(3)}, [](Rank& rank) {
    AllToAll call(rank, [](int, int) { return 20'000; });
    const Graph graph = capture(rank, [&] { call.run(); });
    for (int replay = 0; replay < 5; ++replay) {
      call.load([&](int from, int to) { return (from + 2 * to + replay) % 4 * 6001; }, replay);
      graph.launch(rank.stream);
      rank.wait();
      call.check();
    }
  });
}

TEST_P(Graphs, HostCountsAreRefusedUnderCaptureAndPlansAreNot) {
  run({.ranks = 1}, [](Rank& rank) {
    const RoutingPtr routing = randomRouting({1, 4, 2}, {8});
    const epcclShape_t shape = planShape(*routing, 0);
    size_t bytes = 0;
    REQUIRE_OK(epcclPlanGetSizes(rank.comm, &shape, &bytes, nullptr));
    const auto memory = rank.engine.allocate(bytes);
    Dispatch dispatch(rank, routing);
    const Graph graph = capture(rank, [&] {
      epcclPlan_t plan = nullptr;
      REQUIRE_OK(epcclPlanCreateIn(&plan, rank.comm, &shape, memory.get(), bytes));
      dispatch.in.flags = EPCCL_HOST_COUNTS;
      REQUIRE_ERROR(epcclDispatch(plan, &dispatch.in, &dispatch.out, rank.stream), ncclInvalidUsage,
                    "EPCCL_HOST_COUNTS");
      dispatch.in.flags = 0;
      dispatch.run(plan);
      REQUIRE_OK(epcclPlanDestroy(plan));
    });
    graph.launch(rank.stream);
    rank.wait();
    dispatch.check();
  });
}

TEST_P(Graphs, LaunchesThatOverlapAreAnError) {
  run({.ranks = 2}, [](Rank& rank) {
    rank.quietly([&] { rank.engine.stream(1); });
    AllToAll first(rank, [](int, int) { return 10; });
    AllToAll second(rank, [](int, int) { return 10; });
    const Graph graphs[] = {capture(rank, [&] { first.run(); }), capture(rank, [&] { second.run(); })};
    if (rank.id == 0) {  // whose calls cannot end, because rank 1 makes none
      rank.expectReport(ncclInvalidUsage, {"overlapped"}, [&] {
        graphs[0].launch(rank.engine.stream(0));
        rank.lag(20);
        graphs[1].launch(rank.engine.stream(1));
      });
    }
    rank.barrier();
  });
}

TEST_P(Graphs, ADispatchThatWasNeverLaunchedCannotBeCombined) {
  run({.ranks = 1}, [](Rank& rank) {
    Step step(rank, randomRouting({1, 4, 2}, {8}));
    capture(rank, [&] { step.dispatch.run(step.plan); });
    rank.expectReport(ncclInvalidUsage, {"never launched"}, [&] { step.combine.run(step.plan); });
    REQUIRE(step.combine.flaggedIncomplete());
    step.combine.block().checkGuards();
  });
}

// A serving engine: captured decode steps are still queued when an eager prefill step asks for its counts.
class Server {
 public:
  explicit Server(Rank& rank) : rank_(rank), prefillPlan_(rank, planShape(shapeOf(0), kMostPrefillTokens)) {
    for (int index = 0; index < kGraphs; ++index) {
      const int64_t tokens = kDecodeTokens[index / 2];
      Step& step = decodes_.emplace_back(
          rank, planShape(shapeOf(index), tokens), decodeRouting(index, 0),
          DispatchOptions{.flags = EPCCL_WEIGHTED, .hidden = kHidden, .tokenRoom = tokens},
          CombineOptions{.flags = EPCCL_WEIGHTED, .hidden = kHidden, .tokenRoom = tokens});
      graphs_.push_back(capture(rank, [&] { step.run(); }));
    }
  }

  // Returns the number of steps that it ran.
  int serve(uint64_t seed) {
    reference::Random random(seed);
    std::vector<int> order(kGraphs);
    std::iota(order.begin(), order.end(), 0);
    for (int i = kGraphs - 1; i > 0; --i) std::swap(order[i], order[random.between(0, i)]);
    order.resize(random.between(2, kGraphs));
    for (const int index : order) decodes_[index].load(decodeRouting(index, random.next()), seed + index);

    std::vector<int64_t> tokens(rank_.ranks);
    const double most = seed == 0 ? 1 : std::pow(random.unit(), 3);
    for (int64_t& count : tokens)
      count = std::llround(std::pow(repeats(kMostPrefillTokens, 256), most * random.pick({1.0, 0.7})));
    const RoutingPtr routing = randomRouting(shapeOf(0), tokens, seed);
    Dispatch route(rank_, routing, {.flags = EPCCL_HOST_COUNTS, .routeOnly = true});
    Dispatch dispatch(rank_, routing, {.flags = EPCCL_REUSE_ROUTING, .hidden = kHidden}, seed);
    Combine combine(rank_, routing, {.hidden = kHidden}, seed);

    const bool lags = random.between(0, 4 * rank_.ranks) == rank_.id;
    const int64_t lagsBefore = random.between(0, std::ssize(order));
    for (int64_t position = 0; position <= std::ssize(order); ++position) {
      if (lags && position == lagsBefore) rank_.lag(1);
      position < std::ssize(order) ? graphs_[order[position]].launch(rank_.stream) : route.run(prefillPlan_);
    }
    route.checkHostCounts(prefillPlan_);
    dispatch.run(prefillPlan_);
    combine.run(prefillPlan_);

    for (const int index : order) decodes_[index].check();
    route.check();
    dispatch.check();
    combine.check();
    return static_cast<int>(order.size()) + 1;
  }

 private:
  static constexpr int kGraphs = 6;
  static constexpr int64_t kDecodeTokens[] = {1, 8, 128};
  static constexpr int kMostPrefillTokens = 4096;
  static constexpr int64_t kHidden = 16;

  reference::Shape shapeOf(int graph) const { return {rank_.ranks, 8, 2, kLayouts[(graph + 1) % 3]}; }

  RoutingPtr decodeRouting(int graph, uint64_t seed) const {
    const int64_t room = kDecodeTokens[graph / 2];
    const int64_t rowsOfPair = shapeOf(graph).layout == epcclExpertMajor ? 2 : 1;
    const int64_t fewer = reference::Random(seed).between(0, room);
    return randomRouting(shapeOf(graph), {room, fewer}, seed, {rank_.ranks * room * rowsOfPair});
  }

  Rank& rank_;
  Plan prefillPlan_;
  std::deque<Step> decodes_;
  std::vector<Graph> graphs_;
};

TEST_P(Graphs, QueuedReplaysMixWithHostCountedSteps) {
  run({.ranks = ranksOr(4)}, [](Rank& rank) {
    Server server(rank);
    for (int round = 0, steps = 0; steps < environmentNumber("EPCCL_TEST_CASES", repeats(10'000, 30));
         ++round) {
      rank.note(join({"round ", round, ", after ", steps, " steps"}));
      steps += server.serve(round);
    }
  });
}

}  // namespace
}  // namespace epccl::test
