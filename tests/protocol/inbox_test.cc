#include "protocol/inbox.h"

#include <gtest/gtest.h>

#include "protocol/workspace.h"
#include "reference/workload.h"
#include "regions.h"

namespace epccl {
namespace {

WorkspaceMap mapOf(int ranks, int64_t splitTokens = 0, int64_t splitRowBytes = 0) {
  return WorkspaceMap::make({.ranks = ranks,
                             .ringBytes = std::min<uint64_t>(14 << 20, mostRingBytesBesideInbox(ranks)),
                             .splitTokens = splitTokens,
                             .splitRowBytes = splitRowBytes,
                             .pushes = true});
}

TEST(Inbox, SharesNeverOverlapAndScrubbingSeesEveryTag) {
  for (const int ranks : {1, 2, 3, 8, 72, 1023}) {
    SCOPED_TRACE(ranks);
    const WorkspaceMap map = mapOf(ranks);
    const InboxMap& inbox = map.inbox;
    ASSERT_GE(inbox.offset, map.ring(kBanks - 1) + map.bankBytes);
    ASSERT_LE(inbox.offset + inbox.bytes, map.bytes);
    Regions regions;
    for (const bool words : {false, true}) {
      for (uint32_t index = 0; index < kBanks * ranks; ++index) {
        const uint32_t share = InboxMap::shareOf(index % kBanks, static_cast<int>(index / kBanks));
        const uint32_t start = words ? inbox.wordsOf(share) : inbox.packetsOf(share);
        ASSERT_EQ(start, regions.end());
        ASSERT_TRUE(regions.add(start, start + (words ? inbox.shareWordBytes : inbox.sharePacketBytes)));
      }
    }
    ASSERT_EQ(regions.end(), inbox.bytes);
    EXPECT_EQ(inbox.tagAt(0), kPacketBytes - 4);
    EXPECT_EQ(inbox.tagAt(inbox.packets() - 1), inbox.packetBytes - 4);
    EXPECT_EQ(inbox.tagAt(inbox.packets()), inbox.packetBytes + kWordBytes - 4);
    EXPECT_EQ(inbox.tagAt(inbox.tags() - 1), inbox.bytes - 4);
  }
}

TEST(Inbox, CellsFitTheirShare) {
  reference::Random random(1);
  for (int round = 0; round < 2000; ++round) {
    const InboxMap inbox = mapOf(random.pick({2, 8, 72, 512})).inbox;
    const int64_t rowBytes = 16 * random.between(1, int64_t{1} << random.between(0, 26));
    const auto packets = static_cast<uint32_t>(random.between(0, 32));
    const int64_t words = random.between(0, int64_t{1} << random.between(0, 28));
    const InboxCells cells = InboxCells::make(inbox, rowBytes, packets, words);
    if (cells.count == 0) continue;
    ASSERT_GE(cells.packetBytes, rowBytes + int64_t{packets} * kPacketBytes);
    ASSERT_GE(cells.wordBytes, (int64_t{cells.strips} * kStripWords + words) * kWordBytes);
    ASSERT_LE(uint64_t{cells.count} * cells.packetBytes, inbox.sharePacketBytes);
    ASSERT_LE(uint64_t{cells.count} * cells.wordBytes, inbox.shareWordBytes);
  }
}

TEST(Inbox, TheWorkspaceKeepsItsBudgetAndRoomForSplitCallsComesOnTop) {
  EXPECT_LE(mapOf(8).bytes, 64U << 20);
  EXPECT_LE(mapOf(72).bytes, 160U << 20);
  for (const int ranks : {2, 8, 72}) {
    const InboxCells cells = InboxCells::make(mapOf(ranks, 128, 14336).inbox, 14336, 0, 8);
    EXPECT_GE(cells.count, std::max(128, 128 * 9 / ranks)) << ranks;
  }
}

TEST(Tags, AreClearedOnlyWhenSpentAndLongBeforeTheyMatchAgain) {
  for (const uint32_t step : {0U, 1U, 3U, kTagSteps - 2, 0x7fffffffU, -3U}) {
    const uint32_t last = tagOf(step) | 0xffff;
    EXPECT_FALSE(hasTag(0, tagOf(step)));
    EXPECT_FALSE(isSpent(0xffff, step));
    for (uint32_t inFlight = step - (kBanks - 1); inFlight != step + kBanks; ++inFlight)
      EXPECT_FALSE(isSpent(last, inFlight));
    for (uint32_t later = 2 * kBanks; later <= 2 * kBanks + kInboxScrubSteps; ++later)
      ASSERT_TRUE(isSpent(last, step + later)) << later;
    for (uint32_t later = kBanks; later < kTagSteps; later += kBanks)
      ASSERT_FALSE(hasTag(last, tagOf(step + later))) << later;
  }
}

}  // namespace
}  // namespace epccl
