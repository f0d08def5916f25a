#include "comm/peer_info.h"

#include <algorithm>

#include "base/error.h"

namespace epccl::comm {

void checkAgreement(std::span<const PeerInfo> peers) {
  const auto agree = [&](const char* name, auto field) {
    for (size_t rank = 1; rank < peers.size(); ++rank) {
      if (field(peers[rank]) == field(peers[0])) continue;
      fail(ncclInvalidUsage, "ranks disagree on {}: rank 0 has {}, rank {} has {}", name, field(peers[0]),
           rank, field(peers[rank]));
    }
  };
  agree("the engine (config->device, EPCCL_DEVICE)", [](const PeerInfo& p) {
    return std::string_view(p.options.device == epcclDeviceCuda ? "cuda" : "host");
  });
  agree("EPCCL_RING_BYTES", [](const PeerInfo& p) { return p.options.ringBytes; });
  agree("EPCCL_LINK_RING_BYTES", [](const PeerInfo& p) { return p.options.linkRingBytes; });
  agree("EPCCL_FIRST_STEP", [](const PeerInfo& p) { return p.options.firstStep; });
  agree("config->splitTokens", [](const PeerInfo& p) { return p.options.splitTokens; });
  agree("config->splitRowBytes", [](const PeerInfo& p) { return p.options.splitRowBytes; });
  agree("config->masking", [](const PeerInfo& p) { return p.options.masking; });
  agree("config->maxRanks", [](const PeerInfo& p) { return p.options.maxRanks; });
  agree("config->growsAcrossNodes", [](const PeerInfo& p) { return p.options.growsAcrossNodes; });
  agree("the build option EPCCL_LINK_DELAY_NS", [](const PeerInfo& p) { return p.linkDelayNs; });
}

int ranksOnDevice(std::span<const PeerInfo> peers, int rank) {
  return static_cast<int>(std::ranges::count(peers, peers[rank].gpu, &PeerInfo::gpu));
}

int fewestRanksOnDevice(std::span<const PeerInfo> peers) {
  const int ranks = static_cast<int>(peers.size());
  int fewest = ranks;
  for (int rank = 0; rank < ranks; ++rank) fewest = std::min(fewest, ranksOnDevice(peers, rank));
  return fewest;
}

}  // namespace epccl::comm
