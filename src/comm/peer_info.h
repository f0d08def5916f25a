// What ranks tell each other first, and what they conclude from it.
#pragma once

#include <span>

#include "base/listener.h"
#include "comm/options.h"
#include "engine/engine.h"
#include "nccl/vote.h"

namespace epccl::comm {

struct PeerInfo {
  Options options;
  uint32_t linkDelayNs;
  DeviceUuid gpu;
  nccl::Ballot ballot;
  ListenHandle root;    // rank 0's
  ListenHandle gossip;  // rank 0's token holds for all, as does its epoch
  uint64_t epoch;
};

// Throws, naming the field and two ranks, unless all agree on what shapes the protocol.
void checkAgreement(std::span<const PeerInfo> peers);

int ranksOnDevice(std::span<const PeerInfo> peers, int rank);
int fewestRanksOnDevice(std::span<const PeerInfo> peers);

}  // namespace epccl::comm
