// Which kernel serves a call. These are pure functions. All kernels of an operation speak one protocol, so
// ranks need not choose alike.
#pragma once

#include <optional>

#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"

namespace epccl {
struct BalanceCall;
struct ReplicaTransferCall;
}  // namespace epccl

namespace epccl::gpu {

KernelId chooseKernel(const DeviceComm& comm, const DispatchCall& call);
KernelId chooseKernel(const DeviceComm& comm, const CombineCall& call);
KernelId chooseKernel(const DeviceComm& comm, const AllToAllCall& call);
KernelId chooseKernel(const DeviceComm& comm, const BalanceCall& call);
KernelId chooseKernel(const DeviceComm& comm, const ReplicaTransferCall& call);

// Whether a whole call is launched as the halves of a split one, which its peers cannot tell. That lets a
// small batch with counters be pushed.
bool runsInHalves(const DeviceComm& comm, const CombineCall& call);

// The SM budget that fills a link of so many GB/s each way, if that is known, on a GPU with `sms`.
int automaticSms(std::optional<int> linkRate, bool hasTma, int sms);

// Whether this rank's own tokens need no credit.
bool fitsRings(const CombineCall& call);

// Whether the first half of a split call stages what it pushes, because a peer with a batch for which there
// is room may not push. That peer's second half then need not wait for ours.
bool alsoStages(const DeviceComm& comm, DispatchCall call);
bool alsoStages(const DeviceComm& comm, CombineCall call);

// How a call that pushes would use the inboxes. A row's scales travel as 32-bit words.
InboxCells inboxCellsOf(const DeviceComm& comm, const DispatchCall& call);
InboxCells inboxCellsOf(const DeviceComm& comm, const CombineCall& call);
int64_t scaleWordsOf(const DispatchCall& call);

}  // namespace epccl::gpu
