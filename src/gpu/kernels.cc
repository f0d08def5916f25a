#include "gpu/kernels.h"

#include "gpu/launch/loaded_code.h"
#include "gpu/launch/word_copy.h"
#include "gpu/one_shot/launch.h"
#include "gpu/pipelined/launch.h"
#include "gpu/push/launch.h"
#include "gpu/routing/balance.h"
#include "gpu/routing/id_counts.h"
#include "gpu/rows/replica_transfer.h"
#include "gpu/step/masks.h"
#include "gpu/zero_copy/launch.h"

namespace epccl::gpu {

void preloadKernels(uint32_t sharedBytes) {
  preloadPushDispatch(sharedBytes);
  preloadPushCombine(sharedBytes);
  preloadOneShotDispatch(sharedBytes);
  preloadOneShotCombine(sharedBytes);
  preloadZeroCopyDispatch(sharedBytes);
  preloadZeroCopyCombine(sharedBytes);
  preloadPipelinedDispatch(sharedBytes);
  preloadPipelinedCombine(sharedBytes);
  preloadPipelinedAllToAll(sharedBytes);
  preloadBalance(sharedBytes);
  preloadReplicaTransfer(sharedBytes);
  preloadMaskKernel();
  preloadIdCountsKernel();
  loadedCodeHasTma();  // which has a kernel too
  preloadWordCopy();
}

void launch(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  if (kKernels[kernel].algorithm == Algorithm::kPushDispatch) return launchPush(kernel, comm, call, where);
  if (kKernels[kernel].algorithm == Algorithm::kZeroCopyDispatch)
    return launchZeroCopy(kernel, comm, call, where);
  if (kKernels[kernel].algorithm == Algorithm::kOneShotDispatch)
    return launchOneShot(kernel, comm, call, where);
  launchPipelined(kernel, comm, call, where);
}

void launch(KernelId kernel, const DeviceComm& comm, const CombineCall& call, const Launch& where) {
  if (kKernels[kernel].algorithm == Algorithm::kPushCombine) return launchPush(kernel, comm, call, where);
  if (kKernels[kernel].algorithm == Algorithm::kZeroCopyCombine)
    return launchZeroCopy(kernel, comm, call, where);
  if (kKernels[kernel].algorithm == Algorithm::kOneShotCombine)
    return launchOneShot(kernel, comm, call, where);
  launchPipelined(kernel, comm, call, where);
}

void launch(KernelId kernel, const DeviceComm& comm, const AllToAllCall& call, const Launch& where) {
  launchPipelined(kernel, comm, call, where);
}

void launch(KernelId kernel, const DeviceComm& comm, const BalanceCall& call, const Launch& where) {
  launchBalance(kernel, comm, call, where);
}

void launch(KernelId kernel, const DeviceComm& comm, const ReplicaTransferCall& call, const Launch& where) {
  launchReplicaTransfer(kernel, comm, call, where);
}

}  // namespace epccl::gpu
