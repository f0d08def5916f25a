// What the one-shot kernels have in common. They take up to a warp's lanes of slots a token, and no relays.
// Their rings take no priority in the L2: a whole batch lies there at once, and would push out the code.
#pragma once

#include "gpu/channel/cursors.cuh"

namespace epccl::gpu {

// The last warp fences and announces what was staged, while the others already read.
inline constexpr int kReaderWarps = kBlockWarps - 1;
__device__ __forceinline__ bool isSignalWarp() { return warpId() == kReaderWarps; }

// PeerCursors for any warp.
struct WarpCursors {
  SharedArray<uint32_t> next;

  void place(const WorkspaceMap& map, SharedArena& arena) {
    arena.place(next, size_t{kBlockWarps} * PeerCursors::perWarp(map.ranks));
  }
  __device__ PeerCursors of(const StepContext& step, Worker worker) const {
    return {worker, &next[warpId() * PeerCursors::perWarp(step.ranks())], false};
  }
};

}  // namespace epccl::gpu
