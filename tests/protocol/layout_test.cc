// Where things lie: in a workspace, in a record and in a plan.
#include <gtest/gtest.h>

#include <bit>
#include <cstring>
#include <vector>

#include "protocol/plan.h"
#include "protocol/regions.h"
#include "protocol/tiling.h"
#include "protocol/workspace.h"
#include "reference/workload.h"

namespace epccl {
namespace {

using reference::Random;

void checkBankSignals(const WorkspaceMap& map, uint32_t step, Regions& regions) {
  const int mostExperts = EPCCL_MAX_EXPERT_PLACES / map.ranks;
  const uint32_t lastEntry = map.mailboxDepth - 1;
  for (int peer = 0; peer < map.ranks; ++peer) {
    ASSERT_TRUE(regions.addSignals(map.header(step, peer, 0), map.header(step, peer, kFieldFinished)));
  }
  for (int peer = 0; peer < map.ranks; ++peer) {
    ASSERT_TRUE(regions.addSignals(map.count(step, peer, 0), map.count(step, peer, mostExperts - 1)));
  }
  for (int peer = 0; peer < map.ranks; ++peer) {
    ASSERT_TRUE(regions.addSignals(map.ready(step, peer, 0), map.ready(step, peer, lastEntry)));
  }
  for (int peer = 0; peer < map.ranks; ++peer) {
    ASSERT_TRUE(regions.addSignals(map.credit(step, peer, 0), map.credit(step, peer, lastEntry)));
  }
}

WorkspaceMap randomMap(Random& random, int ranks) {
  return WorkspaceMap::make({ranks,
                             random.pick<uint64_t>({1, 4096, 1 << 20, (9 << 20) + 1, uint64_t{5} << 30}),
                             random.pick({0, 1, 128}), random.pick({0, 16, 14336, 100000})});
}

int randomRanks(Random& random) {
  return random.chance(0.5) ? random.pick({1, 2, 3, 8, 72, 1023, 1024}) : random.between(1, EPCCL_MAX_RANKS);
}

int64_t randomRowBytes(Random& random) { return random.between(0, int64_t{1} << random.between(0, 22)); }

TEST(Workspace, RegionsNeverOverlap) {
  Random random(1);
  for (int ranks = 1; ranks <= EPCCL_MAX_RANKS; ++ranks) {
    SCOPED_TRACE(ranks);
    const WorkspaceMap map = randomMap(random, ranks);
    Regions regions;
    ASSERT_TRUE(regions.add(0, sizeof(RankState)));
    for (const int phase : {0, 1}) {
      ASSERT_TRUE(regions.addSignals(map.barrier(phase, 0), map.barrier(phase, kMaxRoutingParts - 1)));
    }
    for (uint32_t step = 0; step < kBanks; ++step)
      ASSERT_NO_FATAL_FAILURE(checkBankSignals(map, step, regions));
    ASSERT_LE(regions.end(), map.signal(map.signalCount())) << "scrubbing would miss a signal";
    ASSERT_TRUE(regions.add(regions.end(), map.signal(map.signalCount())));

    const uint64_t scratchBytes = sizeof(int32_t) * kMaxRoutingParts * (EPCCL_MAX_EXPERT_PLACES + ranks);
    ASSERT_TRUE(regions.add(map.scratchOffset, map.scratchOffset + scratchBytes));
    for (uint32_t step = 0; step < kBanks; ++step) {
      ASSERT_TRUE(regions.add(map.ring(step), map.ring(step) + map.bankBytes));
      ASSERT_EQ(map.ring(step) % 128, 0U);
    }
    ASSERT_LE(regions.end(), map.bytes);
    ASSERT_LE(map.ringBytes, map.bankBytes);
    ASSERT_TRUE(std::has_single_bit(map.mailboxDepth));
    ASSERT_LE(map.mailboxDepth, 1U << kCellBits);
  }
}

TEST(Workspace, BanksKeepTheirTurnAcrossWrapAround) {
  const WorkspaceMap map = WorkspaceMap::make({3, 1 << 20});
  for (uint32_t step = -8U; step != 8; ++step) {
    for (uint32_t ahead = 1; ahead <= kBanks; ++ahead) {
      EXPECT_EQ(map.ring(step) == map.ring(step + ahead), ahead == kBanks);
      EXPECT_EQ(map.header(step, 1, 0) == map.header(step + ahead, 1, 0), ahead == kBanks);
    }
  }
  EXPECT_EQ(map.ready(0, 1, map.mailboxDepth + 5), map.ready(0, 1, 5));
}

TEST(Workspace, NoInitialSignalMatchesAnEarlyStep) {
  const WorkspaceMap map = WorkspaceMap::make({2, 1 << 20});
  for (const uint32_t firstStep : {0U, 1U, 16U, 0x80000000U, -3U}) {
    std::vector<std::byte> image(map.scratchOffset, std::byte{0xee});
    writeInitialImage(map, firstStep, image.data());
    RankState state;
    std::memcpy(&state, image.data(), sizeof state);
    EXPECT_EQ(state.started, state.finished);
    EXPECT_EQ(static_cast<uint32_t>(state.started >> kLaunchShift) - state.completions, firstStep);
    EXPECT_EQ(state.failed, 0U);
    for (uint32_t index = 0; index < map.signalCount(); ++index) {
      uint64_t word = 0;
      std::memcpy(&word, image.data() + map.signal(index), sizeof word);
      ASSERT_GE(static_cast<int32_t>(firstStep - stepOf(word)), static_cast<int32_t>(kBanks));
    }
  }
}

int64_t sumOfShares(int64_t total, uint32_t each, uint32_t tiles) {
  int64_t sum = 0;
  for (uint32_t tile = 0; tile < tiles; ++tile) sum += Tiling::share(total, each, tile);
  return sum;
}

void checkRing(const Tiling& tiling, const WorkspaceMap& map, int64_t rowBytes, uint32_t dataBytes,
               int rings) {
  ASSERT_GE(tiling.tiles, 1U);
  ASSERT_EQ(sumOfShares(rowBytes, tiling.tileBytes, tiling.tiles), rowBytes);
  ASSERT_LE(tiling.tileBytes, kMaxTileBytes);
  ASSERT_EQ((tiling.tileBytes | tiling.dataOffset | tiling.recordBytes) % 16, 0U);
  ASSERT_LE(tiling.dataOffset + dataBytes, tiling.recordBytes);
  ASSERT_GE(tiling.depth, 1U);
  ASSERT_LE(tiling.depth, map.mailboxDepth);
  ASSERT_LE(tiling.pairCell(rings - 1, tiling.depth - 1) + tiling.recordBytes, map.bankBytes);
}

DispatchRow randomDispatchRow(Random& random) {
  DispatchRow row{.topk = static_cast<int>(random.between(1, EPCCL_MAX_TOPK)),
                  .bytes = randomRowBytes(random)};
  if (random.chance(0.5)) {
    row.format = quantFormat(random.pick({epcclQuantizeFp8Per128, epcclQuantizeFp8PerToken,
                                          epcclQuantizeMxfp8, epcclQuantizeNvfp4}),
                             random.pick({epcclScaleFloat32, epcclScalePackedUe8m0}));
    row.bytes = roundUp<int64_t>(row.bytes, 2);
    row.scaleBytes = static_cast<int>(row.format.scaleBytes);
    row.scaleCount = row.format.scaleCount(row.bytes / 2);
  } else {
    row.scaleBytes = random.pick({1, 2, 4});
    row.scaleCount = randomRowBytes(random) / 16;
  }
  return row;
}

TEST(Formats, RowsAndScalesHaveTheSizesThatTheHeaderPromises) {
  EXPECT_FALSE(quantFormat(epcclQuantizeNone, epcclScalePackedUe8m0).quantizes());
  const QuantFormat plain = quantFormat(epcclQuantizeFp8Per128, epcclScalePowerOfTwo);
  const QuantFormat packed = quantFormat(epcclQuantizeFp8Per128, epcclScalePackedUe8m0);
  const QuantFormat perToken = quantFormat(epcclQuantizeFp8PerToken, epcclScalePackedUe8m0);
  for (const int64_t hidden : {0, 1, 128, 129, 512, 513, 7168, 1 << 30}) {
    EXPECT_EQ(plain.scaleCount(hidden), (hidden + 127) / 128);
    EXPECT_EQ(packed.scaleCount(hidden), (hidden + 511) / 512);
    EXPECT_EQ(perToken.scaleCount(hidden), 1);
    for (const QuantFormat& format : {plain, packed, perToken}) {
      EXPECT_EQ(format.bytesOf(hidden), hidden);
      EXPECT_EQ(format.outputOffset(2 * hidden), hidden);
    }
  }
}

TEST(Tiling, DispatchRecordsHoldTheirRowAndFitTheBank) {
  for (int seed = 0; seed < 5000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const WorkspaceMap map = randomMap(random, randomRanks(random));
    const DispatchRow row = randomDispatchRow(random);
    const Tiling tiling = tileDispatch(map, row, random.chance(0.5));
    ASSERT_EQ(tiling.outTileBytes,
              tiling.tileBytes / (row.format.quantizes() ? 16 / row.format.elementBits : 1));
    ASSERT_EQ(tiling.tileScales * row.scaleBytes % kScaleWordBytes, 0U);
    ASSERT_NO_FATAL_FAILURE(checkRing(tiling, map, row.bytes, tiling.outTileBytes, 1));
    ASSERT_EQ(sumOfShares(row.scaleCount, tiling.tileScales, tiling.tiles), row.scaleCount);
    ASSERT_GE(tiling.scalesOffset, row.topk * sizeof(RecordSlot));
    ASSERT_LE(tiling.scalesOffset + tiling.tileScales * row.scaleBytes, tiling.dataOffset);
    if (row.format.elementsPerScale() != 0) {
      ASSERT_EQ(tiling.tileScales * row.format.elementsPerScale() * 2, tiling.tileBytes)
          << "a scale straddles two tiles";
    }
  }
}

TEST(Tiling, EveryReadersRingFitsTheBank) {
  for (int seed = 0; seed < 5000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const WorkspaceMap map = randomMap(random, randomRanks(random));
    const int64_t rowBytes = randomRowBytes(random);
    const auto grads = static_cast<int>(random.between(0, EPCCL_MAX_TOPK));
    const Tiling tiling = tileCombine(map, rowBytes, grads, random.chance(0.5));
    ASSERT_NO_FATAL_FAILURE(checkRing(tiling, map, rowBytes, tiling.tileBytes, map.ranks));
    ASSERT_GE(tiling.dataOffset, grads * sizeof(float));

    const Tiling fp8 = tileCombine(map, rowBytes, grads, random.chance(0.5), NetPath::kDirect,
                                   quantFormat(epcclQuantizeFp8Per128));
    ASSERT_NO_FATAL_FAILURE(checkRing(fp8, map, rowBytes, fp8.tileBytes / 2, map.ranks));
    ASSERT_EQ(fp8.tileScales * 256, fp8.tileBytes);
    ASSERT_GE(fp8.scalesOffset, grads * sizeof(float));
    ASSERT_LE(fp8.scalesOffset + fp8.tileScales * sizeof(float), fp8.dataOffset);
    ASSERT_LE(fp8.dataOffset - fp8.scalesOffset + fp8.outTileBytes, fp8.tileBytes)
        << "a sum must fit a stage";

    const Tiling plain = tileAllToAll(map);
    ASSERT_GT(plain.tileBytes, 0U);
    ASSERT_NO_FATAL_FAILURE(checkRing(plain, map, plain.tileBytes, plain.tileBytes, map.ranks));
  }
}

// Up to the depth of a mailbox, which bounds every ring. A lone rank has nobody to hold them for.
TEST(Tiling, FirstHalfHoldsTheAgreedTokens) {
  for (int seed = 0; seed < 2000; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int64_t tokens = random.between(1, 256);
    const int64_t rowBytes = random.between(1, 40000);
    const WorkspaceMap map = WorkspaceMap::make({max(2, randomRanks(random)), 4096, tokens, rowBytes});
    for (const Tiling& tiling : {tileCombine(map, rowBytes, EPCCL_MAX_TOPK, true),
                                 tileDispatch(map, {.topk = EPCCL_MAX_TOPK, .bytes = rowBytes}, true)}) {
      ASSERT_GE(tiling.depth, min<int64_t>(tokens * tiling.tiles, map.mailboxDepth));
    }
  }
}

TEST(Plan, ArraysAreAlignedAndNeverOverlap) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const int ranks = randomRanks(random);
    PlanView plan{.topk = static_cast<int32_t>(random.between(1, EPCCL_MAX_TOPK)),
                  .localExperts = static_cast<int32_t>(random.between(1, EPCCL_MAX_EXPERT_PLACES / ranks)),
                  .maxTokens = static_cast<int32_t>(random.between(0, 50)),
                  .maxRecvTokens = static_cast<int32_t>(random.between(0, 50))};
    const bool spansNodes = random.chance(0.5);
    std::vector<std::byte> memory(plan.layOut(ranks, spansNodes, nullptr));
    ASSERT_EQ(plan.layOut(ranks, spansNodes, memory.data()), memory.size());
    Regions regions;
    const auto add = [&](const auto* array, int count) {
      const uint64_t offset = reinterpret_cast<const std::byte*>(array) - memory.data();
      EXPECT_EQ(offset % 16, 0U);
      EXPECT_TRUE(regions.add(offset, offset + count * sizeof *array));
    };
    add(plan.state, 1);
    add(plan.routes, plan.maxTokens * plan.topk);
    add(plan.sentCounts, ranks * plan.localExperts + ranks);
    add(plan.rankOffsets, ranks + 1);
    add(plan.recvRows, plan.maxRecvTokens * plan.topk);
    add(plan.recvWeights, plan.maxRecvTokens * plan.topk);
    if (spansNodes) {
      add(plan.linkIndices, plan.maxTokens * plan.topk);
      add(plan.sentLinkCounts, ranks);
      add(plan.recvLinkIndices, plan.maxRecvTokens);
      add(plan.recvLinkCounts, ranks);
    }
    ASSERT_LE(regions.end(), memory.size());
  }
}

TEST(Plan, SizeDoesNotWrapAtFourGibibytes) {
  PlanView plan{.topk = EPCCL_MAX_TOPK, .localExperts = 1, .maxTokens = 1 << 26, .maxRecvTokens = 1 << 27};
  EXPECT_GT(plan.layOut(1, false, nullptr), uint64_t{128} << 30);
}

}  // namespace
}  // namespace epccl
