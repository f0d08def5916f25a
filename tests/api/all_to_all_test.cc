#include "support/all_to_all.h"

#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(AllToAllv);

void exchange(Rank& rank, const Counts& counts, const AllToAllOptions& options = {}) {
  AllToAll call(rank, counts, options);
  call.run();
  rank.wait();
  call.check();
}

int64_t uneven(int from, int to) { return (from * 7 + to * 3) % 5 * 4099; }

TEST_P(AllToAllv, MovesAnyCountsOfAnyType) {
  run({.ranks = ranksOr(5)}, [](Rank& rank) {
    exchange(rank, [](int, int) { return 0; });
    exchange(rank, [](int from, int to) { return from == 3 && to == 1 ? 1 : 0; });
    for (const ncclDataType_t type : {ncclUint8, ncclFloat16, ncclInt32, ncclFloat64}) {
      rank.note(join({"type ", int{type}}));
      exchange(rank, uneven, {.type = type, .omitRecvCounts = rank.id == 2, .misalignment = rank.id});
      const int64_t room = int64_t{10'000} * rank.ranks;
      exchange(rank, uneven, {.type = type, .sendCapacity = room, .recvCapacity = room + 1});
    }
  });
}

TEST_P(AllToAllv, MessagesOutgrowTheRings) {
  run({.ranks = ranksOr(3), .environment = {{"EPCCL_RING_BYTES", "100K"}}}, [](Rank& rank) {
    exchange(rank, [](int from, int to) { return repeats(2'000'000, 200'000) + 16 * from + to; });
  });
}

TEST_P(AllToAllv, OverflowIsDroppedAndReportedWithTheDemand) {
  run({.ranks = 3}, [](Rank& rank) {
    const auto counts = [](int, int) { return 30'000; };
    for (const int64_t capacity : {0, 40'001, 89'999}) {
      AllToAll call(rank, counts, {.type = ncclInt32, .recvCapacity = rank.id == 1 ? capacity : -1});
      if (rank.id == 1) {
        rank.expectReport(ncclInvalidArgument, {"90000"}, [&] { call.run(); });
      } else {
        call.run();
      }
      rank.wait();
      call.check();
    }
    exchange(rank, uneven);
  });
}

TEST_P(AllToAllv, BadCountsSendNothingAndAreReported) {
  run({.ranks = 3}, [](Rank& rank) {
    // The last would wrap around if the counts were simply added.
    for (const int64_t bad : {int64_t{-5}, int64_t{101}, INT64_MAX}) {
      rank.note(join({"count ", bad}));
      AllToAll call(rank, [&](int from, int to) { return from == 2 && to != 2 ? bad : 100; },
                    {.sendCapacity = 300, .recvCapacity = 300, .silentRank = 2});
      if (rank.id == 2) {
        rank.expectReport(ncclInvalidArgument, {"sendCounts"}, [&] { call.run(); });
      } else {
        call.run();
      }
      rank.wait();
      call.check();
    }
    exchange(rank, uneven);
  });
}

}  // namespace
}  // namespace epccl::test
