// Times what docs/failures.md gives figures for, on eight processes. It prints medians, as rank 0 sees them.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "support/masking.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(Recovery);

// From a moment when all ranks are ready until all have finished.
double millisecondsOf(Rank& rank, const std::function<void()>& call) {
  rank.barrier();
  const auto start = std::chrono::steady_clock::now();
  call();
  rank.barrier();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

void print(const Rank& rank, const char* what, std::vector<double> times) {
  std::ranges::sort(times);
  if (rank.id == 0)
    fmt::print(stderr, "{}: {:.3f} ms, at most {:.3f}\n", what, times[times.size() / 2], times.back());
}

TEST_P(Recovery, Times) {
  run({.ranks = 8, .processes = true, .arenaBytes = 1 << 20, .masking = true}, [](Rank& rank) {
    constexpr int kVerdicts = 100;
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, 60));
    const auto freeMebibytes = [&] {
      double found = 0;
      rank.quietly([&] { found = rank.onGpu ? static_cast<double>(freeGpuBytes()) / (1 << 20) : 0; });
      return found;
    };
    const auto suspend = [&] { REQUIRE_OK(epcclCommSuspend(rank.comm, rank.stream)); };
    std::vector<double> verdicts;
    std::vector<double> suspensions;
    std::vector<double> resumptions;
    std::vector<double> admissions;
    for (int turn = 0; turn < 5; ++turn) {
      int changed = 0;
      const auto agree = [&] {
        for (int count = 0; count < kVerdicts; ++count)
          REQUIRE_OK(epcclCommAgree(rank.comm, nullptr, &changed, rank.stream));
      };
      verdicts.push_back(millisecondsOf(rank, agree) / kVerdicts);
      suspensions.push_back(millisecondsOf(rank, suspend));
      resumptions.push_back(millisecondsOf(rank, [&] { REQUIRE_OK(epcclCommResume(rank.comm)); }));

      rank.barrier();
      if (rank.id != 7) REQUIRE_OK(epcclCommSetMask(rank.comm, 7, 1, rank.stream));
      REQUIRE_EQ(epcclCommAgree(rank.comm, nullptr, &changed, rank.stream),
                 rank.id == 7 ? ncclRemoteError : ncclSuccess);
      admissions.push_back(
          millisecondsOf(rank, [&] { REQUIRE_OK(epcclCommAdmit(rank.comm, 60, nullptr, rank.stream)); }));
    }
    Step(rank, randomRouting({8, 8, 2}, {2})).runAndCheck();
    print(rank, "a verdict", verdicts);
    print(rank, "suspending", suspensions);
    print(rank, "resuming", resumptions);
    print(rank, "admitting", admissions);

    const double awake = freeMebibytes();
    suspend();
    const double asleep = freeMebibytes();
    REQUIRE_OK(epcclCommDestroy(std::exchange(rank.comm, nullptr)));
    const double gone = freeMebibytes();
    if (rank.id == 0 && rank.onGpu) {
      fmt::print(stderr, "GPU memory of a rank: {:.1f} MiB, and {:.1f} while suspended\n",
                 (gone - awake) / rank.ranks, (gone - asleep) / rank.ranks);
    }
  });
}

}  // namespace
}  // namespace epccl::test
