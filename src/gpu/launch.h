// What the engine's host side knows of the kernels.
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
  bool bulkCopy;  // SM90 or later, unless switched off
  bool phases;    // small batches may skip the pipeline

  std::byte* own;                // this rank's workspace
  std::byte* const* workspaces;  // [R], in device memory; the port's outbox for a rank on another node
  StatusBlock* status;

  // Across nodes. The tables are in device memory, and a launch picks those of its call's routing.
  std::byte* mailboxes;
  std::byte* linkRings;
  const Link* links;     // [kNetPaths, R]
  const int32_t* group;  // [groupRanks]
  int32_t groupRanks;
  int32_t member;
};

struct Launch {
  int blocks;            // one an SM; all must be able to run at once
  uint32_t sharedBytes;  // the most that a block may opt in to
  cudaStream_t stream;
  int sharedGpuSms;  // this rank's share, rounded down to even, of a GPU that other ranks use too; else 0
};

// Copies the masks if `copy` is set, and else changes them.
struct MaskRequest {
  int32_t* copy;
  int32_t rank;
  bool masked;
};

// False in a build for SM80 alone, whose code a newer GPU runs too.
bool kernelsHaveBulkCopy();

// Loads every kernel on the current device, since a lazy load can wait for a kernel that waits for it.
void preloadKernels(uint32_t sharedBytes);

void launch(const DeviceComm& comm, const DispatchCall& call, const Launch& where);
void launch(const DeviceComm& comm, const CombineCall& call, const Launch& where);
void launch(const DeviceComm& comm, const AllToAllCall& call, const Launch& where);
void launch(const DeviceComm& comm, const MaskRequest& request, cudaStream_t stream);

}  // namespace epccl::gpu
