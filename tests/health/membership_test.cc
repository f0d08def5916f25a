// A hung rank costs that rank alone, all agree on it, and ranks come back or join.
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <optional>
#include <utility>

#include "support/masking.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Membership);

using Mask = std::vector<int32_t>;

// Short, but beyond what a busy machine or the emulator takes for a call.
double shortTimeout(const Rank& rank) { return rank.onGpu && smallRun() ? 3 : 1; }

struct Verdict {
  Mask mask;
  int changed = -1;
};

Verdict agree(Rank& rank) {
  Verdict verdict{Mask(rank.ranks, -1)};
  REQUIRE_OK(epcclCommAgree(rank.comm, verdict.mask.data(), &verdict.changed, rank.stream));
  return verdict;
}

Mask admit(Rank& rank, double seconds) {
  Mask mask(rank.ranks, -1);
  REQUIRE_OK(epcclCommAdmit(rank.comm, seconds, mask.data(), rank.stream));
  return mask;
}

RoutingPtr withoutMasked(RoutingPtr routing, const Mask& mask) {
  for (int rank = 0; rank < std::ssize(mask); ++rank) {
    if (mask[rank] != 0) routing = without(*routing, rank);
  }
  return routing;
}

// A step that on a GPU is captured once. Its combine reads in place, from memory that was allocated then.
class Served {
 public:
  explicit Served(Rank& rank) : rank_(rank), step_(rank, routing_, {}, {.rowsAt = allocate(rank)}) {
    if (rank.onGpu) graph_.emplace(rank.stream, [&] { step_.run(); });
  }

  // The recipe of docs/failures.md. Returns how often it ran.
  int serve(Mask& mask) {
    for (int runs = 1;; ++runs) {
      step_.load(withoutMasked(routing_, mask), runs);
      graph_ ? graph_->launch(rank_.stream) : step_.run();
      const Verdict verdict = agree(rank_);
      mask = verdict.mask;
      if (verdict.changed != 0) continue;
      step_.check();
      return runs;
    }
  }

 private:
  static void* allocate(Rank& rank) {
    void* memory = nullptr;
    REQUIRE_OK(epcclMemAlloc(rank.comm, &memory, 1 << 20));
    return memory;
  }

  Rank& rank_;
  const RoutingPtr routing_ = randomRouting({rank_.ranks, 3 * rank_.ranks, 3}, {20, 7, 12});
  Step step_;
  std::optional<Graph> graph_;
};

// Rank 0 sends rank 1 more than a first half holds, and rank 1 stops after its own. So rank 0 is held up in
// that call, while rank 2 moves on and finds both missing.
void hangHalfway(Rank& rank, const std::function<void()>& next) {
  const reference::Shape shape{3, 3, 1};
  std::vector<reference::Batch> batches = makeBatches(shape, {4200, 0, 0});
  std::ranges::fill(batches[0].ids, 1);
  Step step(rank, makeRouting(shape, batches), {.flags = EPCCL_SPLIT, .hidden = 8}, {.hidden = 8});
  step.dispatch.run(step.plan);
  rank.wait();
  rank.barrier();
  if (rank.id != 1) {
    REQUIRE_OK(epcclCommSetTimeout(rank.comm,
                                   shortTimeout(rank) * (rank.id == 0 && !rank.config.masking ? 100 : 1)));
    const ncclResult_t result = epcclComplete(step.plan, rank.stream);
    REQUIRE(result == ncclSuccess || (rank.id == 0 && !rank.config.masking));  // where rank 2 has timed out
  }
  next();
  rank.engine.synchronize();
}

TEST_P(Membership, ARankThatHangsInACallIsTheOnlyOneLostAndComesBack) {
  run({.ranks = 3, .slowHost = true, .masking = true}, [](Rank& rank) {
    std::optional<Served> served;
    rank.quietly([&] { served.emplace(rank); });
    Mask mask(3);
    REQUIRE_EQ(served->serve(mask), 1);
    hangHalfway(rank, [&] {
      if (rank.id != 1) {
        REQUIRE_EQ(served->serve(mask), 2);
        REQUIRE(mask == (Mask{0, 1, 0}) && maskOf(rank) == mask);
        REQUIRE_OK(epcclCommSetTimeout(rank.comm, rank.config.timeoutSeconds));
        REQUIRE(admit(rank, 0) == mask);  // nobody asks yet
      }
      rank.barrier();
      if (rank.id == 1)
        REQUIRE_ERROR(epcclCommAdmit(rank.comm, 0, nullptr, rank.stream), ncclRemoteError, "evicted");
      mask = admit(rank, 60);
    });
    REQUIRE(mask == Mask(3) && maskOf(rank) == mask);
    REQUIRE_EQ(served->serve(mask), 1);
  });
}

// A rank may leave right after any collective call, and so the joiner must have its confirmation by then.
TEST_P(Membership, AnAdmissionSucceedsThoughTheOthersLeaveAtOnce) {
  for (int attempt = 0; attempt < (onGpu() ? 1 : 6); ++attempt) {
    run({.ranks = 3, .masking = true}, [](Rank& rank) {
      if (rank.id != 0) {
        REQUIRE_OK(epcclCommSetMask(rank.comm, 0, 1, rank.stream));
        REQUIRE(agree(rank).mask == (Mask{1, 0, 0}));
      }
      rank.barrier();
      REQUIRE(admit(rank, 60) == Mask(3));
      REQUIRE_OK(epcclCommDestroy(std::exchange(rank.comm, nullptr)));
    });
  }
}

TEST_P(Membership, ATimeOutNamesTheRankThatStoppedAndNotOneThatWaitsForIt) {
  run({.ranks = 3, .slowHost = true}, [](Rank& rank) {
    Step step(rank, randomRouting({3, 3, 1}, {4}));
    hangHalfway(rank, [&] {
      if (rank.id == 2) {
        rank.expectReport(ncclRemoteError, {"rank 2, dispatch at step", "waiting for rank 1;"},
                          [&] { step.dispatch.run(step.plan); });
      }
      rank.barrier();
      REQUIRE_OK(epcclCommAbort(rank.comm));
    });
  });
}

// Rank 1 would lose a cut from rank 0, so it evicts that only after one and a half time-outs.
TEST_P(Membership, AWaitForHostCountsOutlastsAnEviction) {
  run({.ranks = 2, .processes = true, .masking = true}, [](Rank& rank) {
    Step step(rank, without(*randomRouting({2, 4, 2}, {5}), 0), {.flags = EPCCL_HOST_COUNTS});
    const auto stopped = static_cast<pid_t>(rank.sumOverRanks(rank.id == 0 ? getpid() : 0));
    if (rank.id == 0) return rank.barrier();
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, rank.onGpu ? 3 : 0.5));
    kill(stopped, SIGSTOP);
    {
      const std::shared_ptr<void> wakes(nullptr, [&](void*) { kill(stopped, SIGCONT); });
      step.dispatch.run(step.plan);
      step.dispatch.checkHostCounts(step.plan);
    }
    rank.barrier();
  });
}

// Ranks 0 and 1 start, and rank 2 joins. Rank 0 then goes, and a new rank 0 joins with rank 2's token.
TEST_P(Membership, RanksAreAddedAndReplacedWhileGraphsStay) {
  std::array<epcclUniqueId, 3> tokens{};
  run({.ranks = 3, .slowHost = true, .masking = true}, [&](Rank& rank) {
    const epcclUniqueId id = rank.newId();
    epcclComm_t first = rank.comm;  // which keeps the GPU open
    epcclConfig_t config = rank.config;
    config.maxRanks = 3;
    config.growsAcrossNodes = rank.nodeCount() > 1;
    std::optional<Served> served;
    const auto start = [&] {
      REQUIRE_OK(epcclCommGetToken(rank.comm, &tokens[rank.id]));
      served.emplace(rank);
    };
    const auto join = [&](int joiner, int sponsor) {
      Mask mask(3, rank.id == joiner);
      mask[joiner] = rank.id != joiner;
      rank.quietly([&] {
        if (rank.id != joiner) return;
        REQUIRE_OK(epcclCommJoin(&rank.comm, tokens[sponsor], joiner, &rank.config));
        start();
      });
      REQUIRE_EQ(served->serve(mask), 1);  // each side by itself
      while (mask != Mask(3)) mask = admit(rank, 0);
      REQUIRE_EQ(served->serve(mask), 1);
    };

    rank.quietly([&] {
      if (rank.id == 2) return;
      REQUIRE_OK(epcclCommInitRank(&rank.comm, 2, id, rank.id, nullptr, &config));
      start();
    });
    join(2, 1);
    rank.quietly([&] {
      if (rank.id != 0) return;
      served.reset();
      REQUIRE_OK(epcclCommDestroy(rank.comm));
    });
    if (rank.id != 0) REQUIRE(agree(rank).mask == (Mask{1, 0, 0}));
    join(0, 2);
    void* memory = nullptr;
    REQUIRE_OK(epcclMemAlloc(rank.comm, &memory, 100));
    rank.quietly([&] { REQUIRE_OK(epcclCommDestroy(first)); });
  });
}

TEST_P(Membership, OnlyTheTokenLetsARankInAndOnlyWhereThereIsRoom) {
  run({.ranks = 1, .masking = true}, [](Rank& rank) {
    epcclUniqueId token{};
    epcclComm_t joined = nullptr;
    epcclConfig_t config = rank.config;
    REQUIRE_ERROR(epcclCommJoin(&joined, token, 0, &config), ncclInvalidArgument, "epcclCommGetToken");
    REQUIRE_OK(epcclCommGetToken(rank.comm, &token));
    REQUIRE_ERROR(epcclCommJoin(&joined, token, 1, &config), ncclInvalidArgument, "room for 1");

    // The place is taken, so nobody lets it in.
    REQUIRE_OK(epcclCommJoin(&joined, token, 0, &config));
    REQUIRE_OK(epcclCommSetTimeout(joined, 0.1));
    REQUIRE_ERROR(epcclCommAdmit(joined, 0, nullptr, rank.stream), ncclRemoteError, "timed out",
                  "epcclCommAdmit");
    REQUIRE_OK(epcclCommDestroy(joined));

    config.timeoutSeconds = 0.3;
    token.internal[40] ^= 1;  // within its secret
    REQUIRE_ERROR(epcclCommJoin(&joined, token, 0, &config), ncclRemoteError, "timed out", "token");
    REQUIRE(joined == nullptr);

    config = rank.config;
    config.maxRanks = EPCCL_MAX_RANKS + 1;
    REQUIRE_ERROR(epcclCommInitAll(&joined, 1, nullptr, nullptr, &config), ncclInvalidArgument, "maxRanks");
    config.maxRanks = 2;
    config.masking = 0;
    REQUIRE_ERROR(epcclCommInitAll(&joined, 1, nullptr, nullptr, &config), ncclInvalidArgument,
                  "config->masking");
  });
}

// The joiner is on another node, for which the communicator is not made.
TEST_P(Membership, AnAdmissionThatFailsCostsOnlyTheJoiner) {
  epcclUniqueId token{};
  std::atomic<bool> hasFailed = false;
  std::atomic<int> lastTurn = INT_MAX;
  run({.ranks = 3, .slowHost = true, .nodes = "2+1", .masking = true}, [&](Rank& rank) {
    const epcclUniqueId id = rank.newId();
    epcclComm_t first = rank.comm;
    epcclConfig_t config = rank.config;
    config.maxRanks = 3;
    std::optional<Served> served;
    rank.quietly([&] {
      if (rank.id == 2) return;
      REQUIRE_OK(epcclCommInitRank(&rank.comm, 2, id, rank.id, nullptr, &config));
      if (rank.id == 0) REQUIRE_OK(epcclCommGetToken(rank.comm, &token));
      served.emplace(rank);
    });
    if (rank.id == 2) {
      REQUIRE_OK(epcclCommJoin(&rank.comm, token, 2, &config));
      REQUIRE(epcclCommAdmit(rank.comm, 0, nullptr, rank.stream) != ncclSuccess);
      REQUIRE(std::string_view(epcclGetLastError(nullptr)).find("growsAcrossNodes") !=
              std::string_view::npos);
      hasFailed = true;
    }
    Mask mask{0, 0, 1};
    for (int turn = 0; rank.id != 2 && turn <= lastTurn; ++turn) {
      if (rank.id == 0 && hasFailed && lastTurn == INT_MAX) lastTurn = turn + 1;
      REQUIRE(admit(rank, 0) == mask);
    }
    if (rank.id != 2) REQUIRE_EQ(served->serve(mask), 1);
    rank.quietly([&] { REQUIRE_OK(epcclCommDestroy(first)); });
  });
}

TEST_P(Membership, RanksInDifferentFunctionsAreToldSo) {
  run({.ranks = 2, .masking = true}, [](Rank& rank) {
    int changed = 0;
    REQUIRE_ERROR(epcclCommAgree(rank.comm, nullptr, nullptr, rank.stream), ncclInvalidArgument, "changed");
    REQUIRE_ERROR(rank.id == 0 ? epcclCommAgree(rank.comm, nullptr, &changed, rank.stream)
                               : epcclCommSuspend(rank.comm, rank.stream),
                  ncclInvalidUsage, "epcclCommAgree", "epcclCommSuspend");
  });
}

}  // namespace
}  // namespace epccl::test
