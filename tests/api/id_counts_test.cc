#include <algorithm>
#include <random>
#include <vector>

#include "support/block.h"
#include "support/world.h"

namespace epccl::test {
namespace {

EPCCL_SUITE(CountIds);
using ManyRanks = EngineTest;  // many_ranks_test.cc instantiates it

std::vector<int> ownersOf(int experts, int ranks) {
  std::vector<int> owners;
  for (int rank = 0; rank < ranks; ++rank) {
    owners.insert(owners.end(), experts / ranks + (rank < experts % ranks ? 1 : 0), rank);
  }
  return owners;
}

void countAndCheck(Rank& rank, ncclDataType_t idType, int tokens, int topk, int experts) {
  rank.note(join({tokens, " tokens, ", experts, " experts"}));
  Block block(rank.engine);
  Buffer& ids = block.add("ids", idType, tokens, topk);
  Buffer& expertSlots = block.add("expertSlots", ncclInt32, experts);
  Buffer& rankTokens = block.add("rankTokens", ncclInt32, rank.ranks);
  Buffer& tokenInRank = block.add("tokenInRank", ncclUint8, tokens, rank.ranks);
  block.reset();
  std::mt19937 random(tokens);
  std::vector<int> values(static_cast<size_t>(tokens) * topk);
  for (int64_t slot = 0; int& id : values) {
    id = std::uniform_int_distribution(-2, experts)(random);  // with one too low and one too high
    ids.setInteger(slot++, id);
  }
  block.upload();
  REQUIRE_OK(epcclCountIds(ids.address(), idType, tokens, topk, experts, expertSlots.address<int32_t>(),
                           rankTokens.address<int32_t>(), tokenInRank.address<uint8_t>(), rank.comm,
                           rank.stream));
  rank.wait();

  const std::vector<int> owners = ownersOf(experts, rank.ranks);
  for (int expert = 0; expert < experts; ++expert)
    expertSlots.setInteger(expert, std::ranges::count(values, expert));
  for (int peer = 0; peer < rank.ranks; ++peer) {
    int reached = 0;
    for (int64_t token = 0; token < tokens; ++token) {
      const auto first = values.begin() + token * topk;
      const bool goes = std::any_of(first, first + topk,
                                    [&](int id) { return id >= 0 && id < experts && owners[id] == peer; });
      tokenInRank.setInteger(token * rank.ranks + peer, goes ? 1 : 0);
      reached += goes ? 1 : 0;
    }
    rankTokens.setInteger(peer, reached);
  }
  block.download();
  block.verify("epcclCountIds");
}

TEST_P(CountIds, CountsAnyBatchWithoutThePeers) {
  run({.ranks = 3}, [](Rank& rank) {
    if (rank.id != 1) return;
    countAndCheck(rank, ncclInt64, 0, 2, 7);
    countAndCheck(rank, ncclInt32, 128, 3, 2);
    countAndCheck(rank, ncclInt64, 129, EPCCL_MAX_TOPK, EPCCL_MAX_EXPERTS);
    countAndCheck(rank, ncclInt32, 5000, 2, 8);
  });
}

TEST_P(ManyRanks, IdsAreCountedForMoreRanksThanTheKernelHasBlocks) {
  run({.ranks = 35, .arenaBytes = 4 << 20}, [](Rank& rank) {
    if (rank.id != 0) return;
    countAndCheck(rank, ncclInt64, 70, 8, 100);
    countAndCheck(rank, ncclInt32, 70, 2, 9);
  });
}

TEST_P(CountIds, BadArgumentsAreNamed) {
  run({.ranks = 1}, [](Rank& rank) {
    const auto count = [&](ncclDataType_t idType, int64_t tokens, int topk, int experts) {
      return epcclCountIds(nullptr, idType, tokens, topk, experts, nullptr, nullptr, nullptr, rank.comm,
                           rank.stream);
    };
    REQUIRE_ERROR(count(ncclFloat32, 0, 1, 1), ncclInvalidArgument, "idType");
    REQUIRE_ERROR(count(ncclInt32, -1, 1, 1), ncclInvalidArgument, "tokens");
    REQUIRE_ERROR(count(ncclInt32, 0, 0, 1), ncclInvalidArgument, "topk");
    REQUIRE_ERROR(count(ncclInt32, 0, 1, 0), ncclInvalidArgument, "experts");
    REQUIRE_ERROR(count(ncclInt32, 1, 1, 1), ncclInvalidArgument, "ids");
    REQUIRE_ERROR(count(ncclInt32, 0, 1, 1), ncclInvalidArgument, "expertSlots");
  });
}

}  // namespace
}  // namespace epccl::test
