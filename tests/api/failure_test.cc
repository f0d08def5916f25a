// Errors that end a communicator. Each must name its cause and release every rank.
#include <future>

#include "support/all_to_all.h"
#include "support/balancing.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Mismatch);
EPCCL_SUITE(Waiting);
EPCCL_SUITE(Refusal);
EPCCL_SUITE(Death);

constexpr double kShortTimeout = 0.1;

// Rank 1 changes one thing.
struct Disagreement {
  const char* field;
  std::function<void(reference::Shape&, DispatchOptions&)> change;
};

TEST_P(Mismatch, InADispatchNamesTheRankAndTheField) {
  const Disagreement disagreements[] = {
      {"operation", [](auto&, auto& call) { call.routeOnly = true; }},
      {"flags", [](auto&, auto& call) { call.flags = EPCCL_WEIGHTED; }},
      {"type", [](auto&, auto& call) { call.type = ncclFloat16; }},
      {"hidden", [](auto&, auto& call) { call.hidden = 9000; }},
      {"scaleCount", [](auto&, auto& call) { call.scaleCount = 2; }},
      {"quantize", [](auto&, auto& call) { call.quantize = epcclQuantizeFp8Per128; }},
      {"experts", [](auto& shape, auto&) { shape.experts = 7; }},
      {"localExperts", [](auto& shape, auto&) { shape.localExperts = 4096; }},
      {"topk", [](auto& shape, auto&) { shape.topk = 3; }},
      {"layout", [](auto& shape, auto&) { shape.layout = epcclMasked; }},
      {"placement", [](auto& shape, auto&) { shape.placement = {1, 0, 2, 3, 4, 5, 6, 7}; }},
  };
  for (const Disagreement& disagreement : disagreements) {
    run({.ranks = 2}, [&](Rank& rank) {
      rank.note(disagreement.field);
      reference::Shape shape{2, 8, 2};
      DispatchOptions options;
      if (rank.id == 1) disagreement.change(shape, options);
      Step step(rank, randomRouting(shape, {20}), options);
      rank.expectReport(ncclInvalidUsage, {disagreement.field, "disagrees"},
                        [&] { step.dispatch.run(step.plan); });
      REQUIRE(step.dispatch.flaggedIncomplete());
      step.dispatch.block().checkGuards();
      step.plan.checkGuards();
      REQUIRE_ERROR(epcclDispatch(step.plan, &step.dispatch.in, &step.dispatch.out, rank.stream),
                    ncclInvalidUsage, disagreement.field);
    });
  }
}

TEST_P(Mismatch, OnlyOneRankQuantizesItsSums) {
  run({.ranks = 2}, [](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {20}), {},
              {.quantize = rank.id == 1 ? epcclQuantizeFp8Per128 : epcclQuantizeNone});
    step.dispatch.run(step.plan);
    rank.wait();
    rank.barrier();
    rank.expectReport(ncclInvalidUsage, {"quantize", "disagrees"}, [&] { step.combine.run(step.plan); });
  });
}

TEST_P(Mismatch, RanksCombineDifferentPlans) {
  run({.ranks = 2}, [](Rank& rank) {
    Step first(rank, randomRouting({2, 8, 2}, {20}, 1));
    Step second(rank, randomRouting({2, 8, 2}, {30}, 2));
    first.dispatch.run(first.plan);
    second.dispatch.run(second.plan);
    rank.wait();
    rank.barrier();
    Step& mine = rank.id == 0 ? first : second;
    rank.expectReport(ncclInvalidUsage, {"plan", "combine"}, [&] { mine.combine.run(mine.plan); });
    REQUIRE(mine.combine.flaggedIncomplete());
    mine.combine.block().checkGuards();
  });
}

TEST_P(Mismatch, ARankSkipsACall) {
  run({.ranks = 3}, [](Rank& rank) {
    Step step(rank, randomRouting({3, 8, 2}, {20}));
    AllToAll next(rank, [](int, int) { return 10; });
    rank.expectReport(ncclInvalidUsage, {"rank 2", "dispatch", "all-to-all", "step"},
                      [&] { rank.id == 2 ? next.run() : step.dispatch.run(step.plan); });
  });
}

// Only the device knows the routed count, so the call cannot be refused.
TEST_P(Mismatch, FewerTokensThanWereRouted) {
  for (const bool inCombine : {false, true}) {
    run({.ranks = 1}, [&](Rank& rank) {
      Step routed(rank, randomRouting({1, 8, 2}, {20}), {.tokenRoom = 20});
      routed.runAndCheck();
      const RoutingPtr fewer = randomRouting({1, 8, 2}, {5}, 0, {20});
      Dispatch dispatch(rank, fewer, {.flags = EPCCL_REUSE_ROUTING});
      Combine combine(rank, fewer);
      rank.expectReport(ncclInvalidUsage, {"20 tokens", "is 5"},
                        [&] { inCombine ? combine.run(routed.plan) : dispatch.run(routed.plan); });
      dispatch.block().checkGuards();
      combine.block().checkGuards();
    });
  }
}

TEST_P(Mismatch, AtCreation) {
  run({.ranks = 2}, [](Rank& rank) {
    epcclConfig_t config = rank.config;
    config.splitTokens = rank.id;
    epcclComm_t comm = nullptr;
    REQUIRE_ERROR(epcclCommInitRank(&comm, 2, rank.newId(), rank.id, nullptr, &config), ncclInvalidUsage,
                  "splitTokens", "rank 1");
  });
}

// Rank 1 stays away from each kind of call in turn.
TEST_P(Waiting, EveryCallTimesOutAndNamesTheAbsentRank) {
  for (const std::string operation : {"route", "dispatch", "combine", "all-to-all"}) {
    run({.ranks = 2, .environment = {{"EPCCL_RING_BYTES", "4K"}}}, [&](Rank& rank) {
      rank.note(operation);
      Step step(rank, randomRouting({2, 8, 2}, {200}), {.routeOnly = operation == "route"});
      AllToAll exchange(rank, [](int, int) { return 100'000; });
      if (operation == "combine") step.dispatch.run(step.plan);
      rank.wait();
      rank.barrier();
      if (rank.id == 0) {
        REQUIRE_OK(epcclCommSetTimeout(rank.comm, kShortTimeout));
        rank.expectReport(ncclRemoteError, {"timed out", "rank 1", operation}, [&] {
          if (operation == "all-to-all") return exchange.run();
          operation == "combine" ? step.combine.run(step.plan) : step.dispatch.run(step.plan);
        });
        if (operation != "all-to-all")
          REQUIRE(operation == "combine" ? step.combine.flaggedIncomplete()
                                         : step.dispatch.flaggedIncomplete());
      }
      rank.barrier();
    });
  }
}

// To the protocol these are all-to-alls.
TEST_P(Waiting, ACallThatBalancesIsNamedAsItself) {
  for (const bool rebalances : {false, true}) {
    run({.ranks = 2}, [&](Rank& rank) {
      reference::Random random(1);
      Placing placing(rank, randomReplicas(random, 2, 8, 2), {}, 2);
      if (rank.id == 0) {
        REQUIRE_OK(epcclCommSetTimeout(rank.comm, kShortTimeout));
        rank.expectReport(ncclRemoteError,
                          {rebalances ? "epcclRebalance at step" : "epcclBalance at step", "timed out"}, [&] {
                            rebalances ? placing.rebalance(std::vector<int64_t>(placing.in.experts))
                                       : placing.balance();
                          });
      }
      rank.barrier();
    });
  }
}

// The peer has sent its header, so the wait is one for rows or for room in a ring.
TEST_P(Waiting, ACallTimesOutInTheMiddle) {
  for (const bool inCombine : {false, true}) {
    run({.ranks = 2}, [&](Rank& rank) {
      rank.note(inCombine ? "combine" : "dispatch");
      Step step(rank, randomRouting({2, 2, 2}, {9000}), {.flags = inCombine ? 0U : EPCCL_SPLIT, .hidden = 8},
                {.flags = EPCCL_SPLIT, .hidden = 8});
      step.dispatch.run(step.plan);
      if (inCombine) step.combine.run(step.plan);
      rank.wait();
      rank.barrier();
      if (rank.id == 0) {
        REQUIRE_OK(epcclCommSetTimeout(rank.comm, kShortTimeout));
        rank.expectReport(ncclRemoteError, {"timed out"}, [&] { step.complete(); });
        REQUIRE(inCombine ? step.combine.flaggedIncomplete() : step.dispatch.flaggedIncomplete());
      }
      rank.barrier();
      REQUIRE_OK(epcclCommAbort(rank.comm));  // or the plan could not be destroyed
    });
  }
}

// Rank 0's dispatch waits for a peer that never comes, until `interrupt` runs on another thread.
std::function<void(Rank&)> interrupted(const std::function<void(Rank&)>& interrupt, const char* word) {
  return [=](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {20}), {.flags = EPCCL_HOST_COUNTS});
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, 1000));
    rank.barrier();
    auto other = std::async(std::launch::async, [&] {
      rank.lag(50);
      interrupt(rank);
    });
    if (rank.id == 0) {
      rank.expectReport(ncclRemoteError, {word}, [&] {
        step.dispatch.run(step.plan);
        REQUIRE_ERROR(epcclPlanWaitCounts(step.plan, nullptr, nullptr, nullptr), ncclRemoteError, word);
      });
    }
    other.get();
    rank.barrier();
  };
}

TEST_P(Waiting, AbortFromAnotherThreadEndsTheWait) {
  run({.ranks = 2}, interrupted(
                        [](Rank& rank) {
                          if (rank.id == 0) REQUIRE_OK(epcclCommAbort(rank.comm));
                        },
                        "aborted"));
}

TEST_P(Waiting, APeersAbortEndsTheWait) {
  run({.ranks = 2}, interrupted(
                        [](Rank& rank) {
                          if (rank.id == 1) REQUIRE_OK(epcclCommAbort(rank.comm));
                        },
                        "rank 1"));
}

TEST_P(Waiting, AShorterTimeOutAppliesToAWaitingCall) {
  run({.ranks = 2}, interrupted([](Rank& rank) { REQUIRE_OK(epcclCommSetTimeout(rank.comm, kShortTimeout)); },
                                "timed out"));
}

// It stands for a rank that compiles for a quarter of an hour.
TEST_P(Waiting, ALongerTimeOutAppliesToAWaitingCall) {
  run({.ranks = 2}, [](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {20}));
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, 0.6));
    rank.barrier();
    auto other = std::async(std::launch::async, [&] {
      rank.lag(20);
      REQUIRE_OK(epcclCommSetTimeout(rank.comm, 1000));
    });
    if (rank.id == 1) rank.lag(800);
    step.runAndCheck();
    other.get();
  });
}

// Rank 1 reads, and so credits, the first call's rows while rank 0 is already waiting in the second.
TEST_P(Waiting, CreditsThatArriveInTheNextCallAreHarmless) {
  run({.ranks = 2, .environment = {{"EPCCL_RING_BYTES", "4K"}}}, [](Rank& rank) {
    Step first(rank, randomRouting({2, 8, 2}, {20, 0}, 1), {.flags = EPCCL_SPLIT}, {}, 1);
    Step second(rank, randomRouting({2, 8, 2}, {200}, 2), {}, {}, 2);
    first.dispatch.run(first.plan);
    if (rank.id == 1) rank.lag(100);
    first.complete();
    second.runAndCheck();
    first.dispatch.check();
  });
}

// Only rank 1 can find this fault. It stays alive, and neither aborts nor destroys its communicator.
TEST_P(Waiting, APeersFailureEndsTheWait) {
  run({.ranks = 2}, [](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {20}), {.tokenRoom = 20});
    step.dispatch.run(step.plan);
    rank.wait();
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, 1000));
    if (rank.id == 1) step.combine.out.tokens = 5;
    rank.expectReport(rank.id == 1 ? ncclInvalidUsage : ncclRemoteError, {"rank 1", "20 tokens"},
                      [&] { step.combine.run(step.plan); });
    rank.barrier();
  });
}

const World kImpatient{.ranks = 3, .environment = {{"EPCCL_RETRY_TIMEOUT", "100ms"}}};
constexpr int kBeyondPatience = 500;  // milliseconds

void sendOneTooMany(Rank& rank, Step& step) {
  epcclDispatchIn_t in = step.dispatch.in;
  ++in.tokens;
  REQUIRE_ERROR(epcclDispatch(step.plan, &in, &step.dispatch.out, rank.stream), ncclInvalidArgument, "129",
                "128");
}

TEST_P(Refusal, PeersAreReleasedAndToldWhy) {
  for (const std::string operation : {"dispatch", "combine", "all-to-all"}) {
    World world = kImpatient;
    if (operation == "combine") world.nodes = "0,1,0";  // no rank of its own node then waits for it
    run(world, [&](Rank& rank) {
      rank.note(operation);
      Step step(rank, randomRouting({3, 8, 2}, {128}));
      AllToAll exchange(rank, [](int, int) { return 10; });
      step.dispatch.run(step.plan);
      rank.wait();
      if (rank.id != 1) {
        const char* why = operation == "dispatch"  ? "129"
                          : operation == "combine" ? "out is NULL"
                                                   : "sendCounts";
        rank.expectReport(ncclRemoteError, {operation + " at step 2", "rank 1 aborted", why}, [&] {
          if (operation == "all-to-all") return exchange.run();
          operation == "combine" ? step.combine.run(step.plan) : step.dispatch.run(step.plan);
        });
      } else if (operation == "dispatch") {
        sendOneTooMany(rank, step);
      } else if (operation == "combine") {
        REQUIRE_ERROR(epcclCombine(step.plan, &step.combine.in, nullptr, rank.stream), ncclInvalidArgument);
      } else {
        REQUIRE_ERROR(
            epcclAllToAllv(nullptr, 0, nullptr, nullptr, 0, nullptr, ncclUint8, rank.comm, rank.stream),
            ncclInvalidArgument);
      }
      rank.barrier();
      if (rank.id != 1) return;
      REQUIRE_ERROR(epcclDispatch(step.plan, &step.dispatch.in, &step.dispatch.out, rank.stream),
                    ncclInvalidUsage, "EPCCL_RETRY_TIMEOUT");
    });
  }
}

TEST_P(Refusal, ALayerAboveCanGiveItsOwnReason) {
  run(kImpatient, [](Rank& rank) {
    Step step(rank, randomRouting({3, 8, 2}, {128}));
    REQUIRE_ERROR(epcclCommRefuse(rank.comm, nullptr), ncclInvalidArgument, "reason");
    if (rank.id == 1) {
      REQUIRE_OK(epcclCommRefuse(rank.comm, "x is sparse"));
    } else {
      rank.expectReport(ncclRemoteError, {"rank 1 aborted", "x is sparse"},
                        [&] { step.dispatch.run(step.plan); });
    }
    rank.barrier();
  });
}

TEST_P(Refusal, ARetryGoesOnAndLeavesTheRankFreeToBeSlow) {
  run({.ranks = 2}, [](Rank& rank) {
    Step step(rank, randomRouting({2, 8, 2}, {128}));
    if (rank.id == 1) sendOneTooMany(rank, step);
    if (rank.id == 1) rank.lag(300);
    step.runAndCheck();
  });
  run(kImpatient, [](Rank& rank) {
    Step step(rank, randomRouting({3, 8, 2}, {128}));
    if (rank.id == 1) sendOneTooMany(rank, step);
    rank.lag(kBeyondPatience);  // for which nobody waits
    rank.barrier();
    if (rank.id != 1) rank.lag(100);
    step.dispatch.run(step.plan);
    if (rank.id == 1) rank.lag(kBeyondPatience);
    step.combine.run(step.plan);
    step.check();
  });
}

TEST_P(Refusal, OneThatAllRanksHadLeavesThemFreeToBeSlow) {
  run(kImpatient, [](Rank& rank) {
    Step step(rank, randomRouting({3, 8, 2}, {128}));
    sendOneTooMany(rank, step);
    if (rank.id == 1) rank.lag(kBeyondPatience);
    step.runAndCheck();

    void* memory = nullptr;
    REQUIRE_ERROR(epcclMemAlloc(rank.comm, nullptr, 0), ncclInvalidArgument);
    if (rank.id == 1) rank.lag(kBeyondPatience);
    REQUIRE_OK(epcclMemAlloc(rank.comm, &memory, 0));
  });
}

TEST_P(Death, SurvivorsLearnOfItLongBeforeTheTimeOut) {
  run({.ranks = 4, .processes = true, .arenaBytes = 4 << 20}, [](Rank& rank) {
    Step step(rank, randomRouting({4, 8, 2}, {20}));
    step.dispatch.run(step.plan);
    rank.wait();
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, 1000));
    rank.barrier();
    if (rank.id == 2) {
      rank.lag(50);
      std::_Exit(EXIT_SUCCESS);
    }
    rank.expectReport(ncclRemoteError, {"rank 2 is gone", "combine at step 2"},
                      [&] { step.combine.run(step.plan); });
    REQUIRE(step.combine.flaggedIncomplete());
  });
}

}  // namespace
}  // namespace epccl::test
