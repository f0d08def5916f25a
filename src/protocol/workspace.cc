#include "protocol/workspace.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "protocol/tiling.h"
#include "protocol/topology.h"

namespace epccl {
namespace {

constexpr uint64_t kMinBankBytes = 8 << 20;
constexpr uint64_t kPageBytes = 4096;
constexpr uint32_t kMailboxEntries = 1 << 16;  // over all peers

}  // namespace

WorkspaceMap WorkspaceMap::make(const WorkspaceNeeds& needs) {
  const auto peers = static_cast<uint32_t>(needs.ranks);
  WorkspaceMap map{};
  map.ranks = needs.ranks;
  map.masking = needs.masking;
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
