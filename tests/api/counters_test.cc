// Combine from rows that are still being written. The property tests mix counters with every other option.
#include <algorithm>
#include <optional>

#include "support/masking.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Counters);
EPCCL_GPU_SUITE(GpuCounters);

constexpr auto kAll = [](int64_t /*counter*/) { return true; };

// As a server that overlaps makes the call, and without the split or the weights.
constexpr unsigned kForms[] = {EPCCL_TOKEN_WEIGHTS | EPCCL_SPLIT, EPCCL_TOKEN_WEIGHTS, EPCCL_SPLIT, 0};

void combine(Step& step) {
  step.combine.run(step.plan);
  if ((step.combine.in.flags & EPCCL_SPLIT) != 0) step.complete();
}

void dispatch(Step& step) {
  step.dispatch.run(step.plan);
  step.rank.wait();
  step.rank.barrier();
}

// A GPU pushes these small batches, unless it is told to stage them.
World staging(World world, bool stages) {
  if (stages) world.environment["EPCCL_PUSH_TOKENS"] = "0";
  return world;
}

CombineOptions byHand(unsigned flags, int64_t counterRows = 0) {
  return {.flags = flags, .sms = 3, .counterRows = counterRows, .testWritesRows = true};
}

// Each rank has two experts, and a token's one slot is `expertOf(rank, token)`.
RoutingPtr routeBy(int ranks, int64_t tokens, const std::function<int(int, int64_t)>& expertOf,
                   epcclLayout_t layout = epcclMasked) {
  const reference::Shape shape{ranks, 2 * ranks, 1, layout};
  std::vector<reference::Batch> batches = makeBatches(shape, {tokens});
  for (int rank = 0; rank < ranks; ++rank) {
    for (int64_t token = 0; token < tokens; ++token) batches[rank].ids[token] = expertOf(rank, token);
  }
  return makeRouting(shape, batches);
}

// The last counter comes first, and each only after the call has had time to read too early.
TEST_P(Counters, RowsThatComeLateAndOutOfOrderGiveTheSameBits) {
  const auto body = inEveryLayout([](Rank& rank, const reference::Shape& shape) {
    for (const unsigned flags : kForms) {
      const int64_t counterRows = shape.layout == epcclRankMajor || rank.id == 1 ? 5 : 0;
      CombineOptions options = byHand(flags, counterRows);
      options.hidden = 4096;
      options.sms = std::min(options.sms, rank.config.sms);
      rank.note(join({nameOf(shape.layout), ", flags ", flags}));
      Step step(rank, randomRouting(shape, {repeats(40, 6)}, flags), {}, options, flags);
      dispatch(step);
      auto writing = std::async(std::launch::async, [&] {
        for (const int64_t least : {3, 1, 0}) {
          rank.lag(10);
          step.combine.writer().write([&](int64_t counter) { return counter % 4 >= least; });
        }
      });
      combine(step);
      writing.get();
      step.check();
    }
  });
  run({.ranks = ranksOr(3)}, body);
  if (onGpu()) run(staging({.ranks = ranksOr(3)}, true), body);
}

// Rank 1's first expert has rank 0's tokens, and comes only once rank 2, whose tokens are at the second, is
// done.
TEST_P(Counters, ALateExpertHoldsUpOnlyTheRanksThatNeedIt) {
  for (const unsigned flags : kForms) {
    std::promise<void> isDone;
    run(staging({.ranks = 3, .nodes = "1"}, flags == EPCCL_TOKEN_WEIGHTS), [&](Rank& rank) {
      rank.note(join({"flags ", flags}));
      Step step(rank, routeBy(3, 20, [](int source, int64_t) { return source == 2 ? 3 : 2; }), {},
                byHand(flags));
      dispatch(step);
      // A first half that finds the weights missing leaves its sums to the second.
      if (rank.id == 1) rank.lag(50);
      auto writing = std::async(std::launch::async, [&] {
        if (rank.id != 1) return true;
        step.combine.writer().write([](int64_t expert) { return expert == 1; });
        const bool wasInTime =
            isDone.get_future().wait_for(std::chrono::seconds(20)) == std::future_status::ready;
        step.combine.writer().write(kAll);
        return wasInTime;
      });
      combine(step);
      rank.wait();
      if (rank.id == 2) isDone.set_value();
      REQUIRE(writing.get());
      step.check();
    });
  }
}

// Every other token waits for the first expert, and the output is read while the call runs.
TEST_P(GpuCounters, TokensOvertakeThoseOfALateExpert) {
  constexpr int64_t kTokens = 60;
  run(staging({.ranks = 1}, true), [](Rank& rank) {
    Step step(rank, routeBy(1, kTokens, [](int, int64_t token) { return token % 2; }), {},
              byHand(EPCCL_TOKEN_WEIGHTS));
    dispatch(step);
    combine(step);
    step.combine.writer().write([](int64_t expert) { return expert == 1; });
    const auto isWritten = [&](int64_t token) {
      const std::byte* row = step.combine.result(token);
      return std::count(row, row + 8, std::byte{Block::kPoison}) != 8;
    };
    for (int64_t token = 1; token < kTokens; token += 2) {
      for (step.combine.block().download(); !isWritten(token); step.combine.block().download())
        REQUIRE(!isIdle(rank.stream));
    }
    for (int64_t token = 0; token < kTokens; token += 2) REQUIRE(!isWritten(token));
    step.combine.writer().write(kAll);
    step.check();
  });
}

TEST_P(Counters, AFirstHalfWaitsForNoPeer) {
  run({.ranks = 2}, [](Rank& rank) {
    for (const unsigned flags : {EPCCL_SPLIT | EPCCL_TOKEN_WEIGHTS, EPCCL_SPLIT}) {
      Step step(rank, randomRouting({2, 8, 3, epcclMasked}, {9}), {}, {.flags = flags, .counterRows = 0},
                flags);
      dispatch(step);
      for (const int turn : {0, 1}) {
        if (rank.id == turn) step.combine.run(step.plan);
        rank.wait();
        rank.barrier();
      }
      step.complete();
      step.check();
    }
  });
}

TEST_P(GpuCounters, AGraphWaitsAnewInEachReplay) {
  run({.ranks = 2}, [](Rank& rank) {
    for (const unsigned flags : kForms) {
      const auto routingOf = [](uint64_t seed) {
        return randomRouting({2, 8, 3, epcclMasked}, {9}, seed, {18});
      };
      Step step(rank, planShape(routingOf(0)->shape(), 9), routingOf(0), {}, byHand(flags, 4));
      std::optional<Graph> graph;
      rank.quietly([&] { graph.emplace(rank.stream, [&] { step.run(); }); });
      for (uint64_t seed = 1; seed <= 3; ++seed) {
        step.load(routingOf(seed), seed);
        graph->launch(rank.stream);
        rank.lag(20);
        step.combine.writer().writeSoon(seed).get();
        step.check();
      }
      rank.quietly([&] { graph.reset(); });
    }
  });
}

// Rank 0's second expert never comes. Its peer has all the time.
TEST_P(Counters, OneThatNeverComesIsATimeOutThatNamesIt) {
  struct Case {
    epcclLayout_t layout;
    unsigned flags;
    int64_t counterRows;
    int64_t missing;
    const char* name;
  };
  for (const Case& each : {Case{epcclMasked, kForms[0], 0, 1, "local expert 1"},
                           {epcclMasked, kForms[1], 2, 4, "local expert 1"},
                           {epcclExpertMajor, kForms[2], 0, 1, "local expert 1"},
                           {epcclRankMajor, kForms[3], 4, 2, "block of rows"}}) {
    run(staging({.ranks = 2}, each.layout != epcclMasked), [&](Rank& rank) {
      rank.note(join({"flags ", each.flags}));
      Step step(rank,
                routeBy(
                    2, 6, [](int, int64_t token) { return token % 2; }, each.layout),
                {}, byHand(each.flags, each.counterRows));
      dispatch(step);
      step.combine.writer().write([&](int64_t counter) { return counter != each.missing; });
      REQUIRE_OK(epcclCommSetTimeout(rank.comm, rank.id == 0 ? 0.5 : kNever));
      rank.barrier();
      const auto expectError = [&](Words words) {
        rank.expectReport(ncclRemoteError, words, [&] { combine(step); });
      };
      rank.id == 0 ? expectError({"timed out", join({"counters[", each.missing, "]"}), each.name})
                   : expectError({"rank 0"});
      REQUIRE_OK(epcclCommAbort(rank.comm));  // which spares the peer its grace for a rank that timed out
      rank.barrier();
    });
  }
}

TEST_P(Counters, AnAbortEndsTheWait) {
  for (const unsigned flags : {EPCCL_SPLIT, 0U}) {
    run(staging({.ranks = 1}, flags == 0), [&](Rank& rank) {
      Step step(rank, randomRouting({1, 4, 2, epcclMasked}, {5}), {}, byHand(flags));
      dispatch(step);
      REQUIRE_OK(epcclCommSetTimeout(rank.comm, kNever));
      auto other = std::async(std::launch::async, [&] {
        rank.lag(50);
        REQUIRE_OK(epcclCommAbort(rank.comm));
      });
      rank.expectReport(ncclRemoteError, {"aborted"}, [&] { combine(step); });
      other.get();
      REQUIRE(step.combine.flaggedIncomplete());
    });
  }
}

// Rank 1's rows never come. The small rings also make it wait for credits, from peers that are not to blame.
TEST_P(Counters, WithMaskingOnlyTheRankOfALateWriterIsLostAndTheCallIsFlagged) {
  for (const unsigned flags : {EPCCL_SPLIT | EPCCL_TOKEN_WEIGHTS, 0U}) {
    run(staging({.ranks = 3, .environment = {{"EPCCL_RING_BYTES", "4K"}}, .masking = true}, flags == 0),
        [&](Rank& rank) {
          rank.note(join({"flags ", flags}));
          const RoutingPtr routing = randomRouting({3, 9, 3, epcclMasked}, {20});
          Step step(rank, routing, {}, byHand(flags));
          dispatch(step);
          if (rank.id != 1) step.combine.writer().write(kAll);
          REQUIRE_OK(epcclCommSetTimeout(rank.comm, rank.id == 1 ? 1 : kNever));
          rank.barrier();
          if (rank.id == 1) {
            rank.expectReport(ncclRemoteError, {"timed out", "local expert"}, [&] { combine(step); });
          } else {
            combine(step);
            rank.wait();
            REQUIRE(maskOf(rank) == (std::vector{0, 1, 0}));
            REQUIRE(step.combine.flaggedIncomplete());
            Step(rank, without(*routing, 1), {}, {.counterRows = 0}).runAndCheck();
          }
          rank.barrier();
          REQUIRE_OK(epcclCommAbort(rank.comm));
        });
  }
}

}  // namespace
}  // namespace epccl::test
