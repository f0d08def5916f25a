#include "protocol/workspace.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "protocol/tiling.h"
#include "protocol/topology.h"

namespace epccl {
namespace {

constexpr uint64_t kMinBankBytes = 8 << 20;
constexpr uint64_t kPageBytes = 4096;
constexpr uint32_t kMailboxEntries = 1 << 16;  // over all peers
constexpr uint64_t kMinInboxBytes = 8 << 20;

// A split combine with the tokens' weights pushes a row for each slot. So a source has room for its even part
// of top-8 and three standard deviations more, and at least for a row for each token.
uint64_t splitInboxBytes(const WorkspaceNeeds& needs) {
  const int64_t tokens = std::min<int64_t>(needs.splitTokens, kDefaultPushTokens);
  const double even = 8.0 * static_cast<double>(tokens) / needs.ranks;
  const auto slots = static_cast<int64_t>(std::ceil(even + 3 * std::sqrt(even)));
  return InboxMap::bytesFor(needs.ranks, std::max(tokens, slots), needs.splitRowBytes);
}

uint64_t workspaceBudget(int ranks) {
  constexpr uint64_t kLeast = 60 << 20;
  constexpr uint64_t kMost = 158 << 20;
  constexpr uint64_t kPerRank = 7 << 18;  // beyond the first sixteen
  return std::min(kLeast + kPerRank * std::max(ranks - 16, 0), kMost);
}

}  // namespace

uint64_t mostRingBytesBesideInbox(int ranks) {
  return workspaceBudget(ranks) / kBanks * 2 / 3 / kPageBytes * kPageBytes;
}

WorkspaceMap WorkspaceMap::make(const WorkspaceNeeds& needs) {
  const auto peers = static_cast<uint32_t>(needs.ranks);
  WorkspaceMap map{};
  map.ranks = needs.ranks;
  map.masking = needs.masking;
  map.splitTokens = static_cast<uint32_t>(needs.splitTokens);
  map.mailboxDepth = std::min(std::bit_floor(kMailboxEntries / peers), kMaxMailboxDepth);
  map.countsStride = EPCCL_MAX_EXPERT_PLACES / peers;

  // In a split combine any peer may hold a row for each of a rank's tokens.
  const uint64_t splitBytes = peers * needs.splitTokens * stagedRowBound(needs.splitRowBytes);
  map.bankBytes = roundUp(std::max({kMinBankBytes, needs.ringBytes, splitBytes}), kPageBytes);
  map.ringBytes = needs.ringBytes;

  if (const Topology* topology = needs.topology) {
    for (const NetPath path : {NetPath::kRelay, NetPath::kDirect}) {
      map.linkShares[static_cast<int>(path)] = topology->shares(path);
    }
    for (int rank = 0; rank < needs.ranks; ++rank) {
      const auto members = static_cast<uint32_t>(topology->groupOf(rank, NetPath::kRelay).size());
      if (members > 1) map.relayPairs = std::max(map.relayPairs, roundUp(peers, members));
    }
    map.linkBankBytes =
        roundUp(std::max({needs.linkRingBytes, uint64_t{peers} * kMaxRecordBytes, splitBytes}), kPageBytes);
  }
  map.bankSignals =
      roundUp(peers * (kHeaderStride + map.countsStride + (map.spansNodes() ? kLinkCopyWords : 0)) +
                  (2 * peers + map.relayPairs) * map.mailboxDepth,
              32U);

  map.maskOffset = signal(map.signalCount());
  map.zerosOffset = roundUp<uint64_t>(map.maskOffset + peers * sizeof(Mask), kPageBytes);
  map.scratchOffset = map.zerosOffset + kMaxTileBytes;
  const uint64_t scratchBytes = sizeof(int32_t) * kMaxRoutingParts * (EPCCL_MAX_EXPERT_PLACES + 2 * peers);
  map.ringsOffset = roundUp(map.scratchOffset + scratchBytes, kPageBytes);
  map.relayRingsOffset = map.ringsOffset + kBanks * map.bankBytes;
  map.bytes = map.relayRingsOffset + (map.relayPairs != 0 ? kBanks * map.linkBankBytes : 0);
  if (needs.pushes) {
    const uint64_t budget = workspaceBudget(needs.ranks);
    const uint64_t left = budget - std::min(budget, map.bytes);
    map.inbox =
        InboxMap::make(map.bytes, std::max({left, kMinInboxBytes, splitInboxBytes(needs)}), needs.ranks);
    map.bytes = roundUp(map.bytes + map.inbox.bytes, kPageBytes);
  }
  return map;
}

void writeInitialImage(const WorkspaceMap& map, uint32_t firstStep, std::byte* image) {
  std::memset(image, 0, map.scratchOffset);
  RankState state{};
  state.started = state.finished = uint64_t{firstStep} << kLaunchShift;
  state.reportedLaunch = firstStep - 1;
  std::memcpy(image, &state, sizeof state);
  const uint64_t expired = expiredWord(firstStep);
  for (uint32_t index = 0; index < map.signalCount(); ++index) {
    std::memcpy(image + WorkspaceMap::signal(index), &expired, sizeof expired);
  }
}

}  // namespace epccl
