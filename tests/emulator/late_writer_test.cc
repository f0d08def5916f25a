// A peer that hangs in the middle of a zero-copy dispatch, which only the emulator can arrange.
#include <algorithm>

#include "emulator/kernel.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_GPU_SUITE(LateWriter);

constexpr size_t kBytes = 2 << 20;
constexpr int kOwner = 0;

// The owner's call ends while its peer hangs. `next` then gives memory of the owner's, and this tells whether
// the peer changed that when it woke.
template <class Next>
bool lateRowsReach(Rank& rank, bool aborts, Next next) {
  void* memory = nullptr;
  rank.quietly([&] { REQUIRE_OK(epcclMemAlloc(rank.comm, &memory, kBytes)); });
  Step step(rank, randomRouting({2, 4, 2}, {0, 200}),
            {.sms = 2, .place = {static_cast<std::byte*>(memory), kBytes}});
  rank.quietly([] { emulator::tmaStoresStall = true; });

  if (rank.id != kOwner) {
    step.dispatch.run(step.plan);
    rank.barrier();
    rank.engine.synchronize();  // with or without an error, since the owner had nothing to send
    rank.barrier();
    return rank.sumOverRanks(0) != 0;
  }
  rank.expectReport(ncclRemoteError, {aborts ? "aborted" : "timed out"}, [&] {
    step.dispatch.run(step.plan);
    rank.lag(1000);  // for both to reach the stores
    REQUIRE_OK(aborts ? epcclCommAbort(rank.comm) : epcclCommSetTimeout(rank.comm, 0.1));
  });
  REQUIRE(step.dispatch.flaggedIncomplete());
  const std::shared_ptr<std::byte> watched = next(static_cast<std::byte*>(memory));
  std::fill_n(watched.get(), kBytes, std::byte{7});
  emulator::tmaStoresStall = false;
  rank.barrier();
  rank.barrier();  // the peer's call has ended
  return rank.sumOverRanks(kBytes - std::count(watched.get(), watched.get() + kBytes, std::byte{7})) != 0;
}

const World kWorld{.ranks = 2, .environment = {{"EPCCL_PHASED_KERNELS", "0"}}};

// Without this, the next case would prove nothing.
TEST_P(LateWriter, WritesIntoAnOutputThatIsKept) {
  run(kWorld, [](Rank& rank) {
    REQUIRE(lateRowsReach(rank, false, [](std::byte* memory) {
      return std::shared_ptr<std::byte>(memory, [](std::byte*) {});
    }));
  });
}

TEST_P(LateWriter, HarmsNothingThatTheOwnerAllocatesAfterATimeOutOrAnAbort) {
  for (const bool aborts : {false, true}) {
    run(kWorld, [=](Rank& rank) {
      REQUIRE(!lateRowsReach(rank, aborts, [&](std::byte* memory) {
        REQUIRE_OK(epcclMemFree(rank.comm, memory));
        return rank.engine.allocate(kBytes);
      }));
    });
  }
}

}  // namespace
}  // namespace epccl::test
