#include "comm/host_counts.h"

#include <gmock/gmock.h>

#include <future>
#include <thread>

#include "cpu/memory.h"
#include "protocol/signal.h"

namespace epccl::comm {
namespace {

class HostCountsTest : public testing::Test {
 protected:
  HostCounts::Request issue() {
    const HostCounts::Request request = counts.next();
    counts.issue();
    return request;
  }
  void answer(HostCounts::Request request, uint32_t value) {
    std::atomic_ref(counts.wordsOf(request)[kCountsTokens])
        .store(signalWord(HostCounts::ticket(request), value));
  }

  cpu::HostAllocator allocator;
  HostCounts counts{allocator, 4};
  status::Status status{0, 100};
};

TEST_F(HostCountsTest, AnEarlierAnswerInTheSamePlaceSatisfiesNoWait) {
  const HostCounts::Request earlier = issue();
  while (counts.wordsOf(counts.next()) != counts.wordsOf(earlier)) issue();
  const HostCounts::Request later = issue();
  answer(earlier, 11);
  const auto engineRuns = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    answer(later, 22);
  });
  EXPECT_EQ(counts.await(later, kCountsTokens, status), 22U);
}

TEST_F(HostCountsTest, KeepsTheLatestAnswersAndSaysWhenOneIsGone) {
  const HostCounts::Request first = counts.next();
  for (uint32_t value = 0; value < 64; ++value) answer(issue(), value);
  for (uint32_t value = 0; value < 64; ++value)
    EXPECT_EQ(counts.await(first + value, kCountsTokens, status), value);
  issue();
  EXPECT_THAT([&] { (void)counts.await(first, kCountsTokens, status); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("gone")));
}

TEST(HostCountsTicket, NeverMatchesZeroedMemoryNorItsPlacesPreviousUse) {
  for (HostCounts::Request request = UINT32_MAX - 100ULL; request < UINT32_MAX + 100ULL; ++request) {
    EXPECT_NE(HostCounts::ticket(request), 0U);
    EXPECT_NE(HostCounts::ticket(request), HostCounts::ticket(request - HostCounts::kAnswers));
  }
}

}  // namespace
}  // namespace epccl::comm
