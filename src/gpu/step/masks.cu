#include "gpu/device/warp.cuh"
#include "gpu/launch/cuda_launch.cuh"
#include "gpu/runtime/check.h"
#include "gpu/step/masks.h"

namespace epccl::gpu {
namespace {

struct MaskParams {
  DeviceComm comm;
  MaskRequest request;
};

// One warp.
__global__ void maskKernel(const __grid_constant__ MaskParams params) {
  const DeviceComm& comm = params.comm;
  const MaskRequest& request = params.request;
  auto* masks = reinterpret_cast<int32_t*>(comm.own + comm.map.maskOffset);
  for (int peer = laneId(); peer < comm.map.ranks; peer += kLanes) {
    if (request.copy != nullptr) {
      request.copy[peer] = loadRelaxed(&masks[peer]) != kMaskClear;
    } else if (peer != comm.rank && (request.rank < 0 || request.rank == peer)) {
      swapIfEqual<int32_t>(&masks[peer], request.masked ? kMaskClear : kMaskSet,
                           request.masked ? kMaskSet : kMaskClear);
    }
  }
}

}  // namespace

void preloadMaskKernel() { check(loadKernel(maskKernel, 0), "loading a kernel"); }

void launchMaskKernel(const DeviceComm& comm, const MaskRequest& request, cudaStream_t stream) {
  check(launchKernel(maskKernel, 1, kLanes, 0, stream, MaskParams{comm, request}), "launching a kernel");
}

}  // namespace epccl::gpu
