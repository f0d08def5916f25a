// What the engine's host side hands to a launch.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/calls.h"
#include "protocol/fault.h"
#include "protocol/proxy_channel.h"
#include "protocol/workspace.h"

namespace epccl::gpu {

// The communicator as a kernel sees it.
struct DeviceComm {
  WorkspaceMap map;
  int32_t rank;
  bool hasTma;              // SM90 or later, unless switched off
  bool oneShots;            // small batches may skip the pipeline
  int32_t pushTokens;       // and those up to this size may be pushed
  int32_t splitPushTokens;  // or this size, in a split call
  int32_t defaultSms;
  uint32_t sharedBytes;  // the most that a block may opt in to

  std::byte* own;  // this rank's workspace
  std::byte* const*
      workspaces;  // [R], in device memory; the proxy channel's outbox for a rank on another node
  StatusBlock* status;

  // Across nodes. The tables are in device memory, and a launch picks those of its call's path.
  std::byte* proxySignals;
  std::byte* linkRings;
  const Link* links;     // [kNetPaths, R]
  const int32_t* group;  // [groupRanks]
  int32_t groupRanks;
  int32_t member;
};

struct Launch {
  int blocks;  // one an SM; all must be able to run at once
  cudaStream_t stream;
  int sharedGpuSms;  // this rank's share, rounded down to even, of a GPU that other ranks use too; else 0
};

}  // namespace epccl::gpu
