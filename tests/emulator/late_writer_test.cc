// A peer that hangs in the middle of a zero-copy dispatch, which only the emulator can arrange.
#include <algorithm>

#include "emulator/kernel.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_GPU_SUITE(LateWriter);

TEST_P(LateWriter, HarmsNothingThatTheOwnerAllocatesAfterItsTimeOut) {
  run({.ranks = 2, .environment = {{"EPCCL_PHASED_KERNELS", "0"}}}, [](Rank& rank) {
    constexpr size_t kBytes = 2 << 20;
    constexpr int kOwner = 0;
    void* memory = nullptr;
    rank.quietly([&] { REQUIRE_OK(epcclMemAlloc(rank.comm, &memory, kBytes)); });
    Step step(rank, randomRouting({2, 4, 2}, {0, 200}),
              {.sms = 2, .place = {static_cast<std::byte*>(memory), kBytes}});
    rank.quietly([] { emulator::tmaStoresStall = true; });

    if (rank.id != kOwner) {
      step.dispatch.run(step.plan);
      rank.barrier();
      rank.engine.synchronize();  // with or without an error, since the owner had nothing to send
      return rank.barrier();
    }
    rank.expectReport(ncclRemoteError, {"timed out", "rank 1"}, [&] {
      step.dispatch.run(step.plan);
      rank.lag(1000);  // for both to reach the stores
      REQUIRE_OK(epcclCommSetTimeout(rank.comm, 0.1));
    });
    REQUIRE(step.dispatch.flaggedIncomplete());
    REQUIRE_OK(epcclMemFree(rank.comm, memory));
    const std::shared_ptr<std::byte> next = rank.engine.allocate(kBytes);
    std::fill_n(next.get(), kBytes, std::byte{7});
    emulator::tmaStoresStall = false;
    rank.barrier();
    rank.barrier();  // the peer's call has ended
    REQUIRE_EQ(std::count(next.get(), next.get() + kBytes, std::byte{7}), ptrdiff_t{kBytes});
  });
}

}  // namespace
}  // namespace epccl::test
