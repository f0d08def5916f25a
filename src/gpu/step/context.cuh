// What every thread of a kernel knows of its call: the communicator, the step's number, the kernel's traits.
#pragma once

#include "gpu/device/divisor.cuh"
#include "gpu/launch/device_comm.h"
#include "gpu/launch/kernel_table.h"
#include "gpu/launch/shared_arena.cuh"

namespace epccl::gpu {

// A block's, in its shared memory.
struct StepState {
  PlanState plan;                  // as the call found it
  uint32_t fields[kAgreedFields];  // our header
  uint32_t number;
  uint32_t launch;
  uint32_t gaveUp;
  uint32_t unchecked;  // in a call that pushes: what HeaderWords has yet to check
  bool mayStart;       // unlike gaveUp it never changes, so all threads branch alike on it
};
static_assert(sizeof(StepState) <= SharedArena::kStateBytes);

// What every kernel is launched with, beside its call.
struct StepParams {
  DeviceComm comm;
  SharedArray<std::byte*> workspaces;  // [R]
  SharedArray<Link> links;             // [R], across nodes
  Divisor ranks;
  Divisor tiles;
  Divisor depth;
  Divisor scrubRounds;  // steps in which scrubbing visits every signal

  static StepParams make(const DeviceComm& comm, const Tiling& tiling, SharedArena& arena) {
    StepParams params{.comm = comm,
                      .ranks = Divisor(comm.map.ranks),
                      .tiles = Divisor(tiling.tiles),
                      .depth = Divisor(tiling.depth),
                      .scrubRounds = Divisor(comm.map.signalCount() / kScrubbedPerStep)};
    if (comm.map.spansNodes() && tiling.path == NetPath::kDirect) {
      params.comm.links += comm.map.ranks;
      params.comm.groupRanks = 1;
      params.comm.member = 0;
    }
    arena.place(params.workspaces, comm.map.ranks);
    arena.place(params.links, comm.map.spansNodes() ? comm.map.ranks : 0);
    return params;
  }
};

// A token's K slots lie across a warp, in one round or two.
inline constexpr int kSlotRounds = 2;

// A function that is not inlined takes this by value. Once its address escapes, the kernel can no longer
// treat its traits and its parameters as constants.
class StepContext {
 public:
  __device__ StepContext(const StepParams& params, const CallCommon& call, Traits traits)
      : params_(params), call_(call), traits_(traits) {}

  // A constant once everything is inlined, so the code behind a missing trait vanishes.
  __device__ bool has(Trait trait) const { return (traits_ & trait) != 0; }
  __device__ bool usesTma() const { return !has(kWithoutTma) || comm().hasTma; }

  template <class Visit>
  __device__ __forceinline__ void forEachRound(int topk, Visit visit) const {
    visit(0, laneId());
    if (has(kWide) && topk > kLanes) visit(1, kLanes + laneId());
  }

  __device__ const StepParams& params() const { return params_; }
  __device__ const DeviceComm& comm() const { return params_.comm; }
  __device__ const WorkspaceMap& map() const { return comm().map; }
  __device__ const CallCommon& call() const { return call_; }
  __device__ const Tiling& tiling() const { return call_.tiling; }
  __device__ int rank() const { return comm().rank; }
  __device__ int ranks() const { return map().ranks; }
  __device__ const Divisor& byRanks() const { return params_.ranks; }
  __device__ const Divisor& byTiles() const { return params_.tiles; }
  __device__ const Divisor& byDepth() const { return params_.depth; }
  __device__ std::byte* own() const { return comm().own; }
  __device__ RankState& rankState() const { return *reinterpret_cast<RankState*>(own()); }

  // These hold after enterStep().
  __device__ uint32_t number() const { return number_; }
  __device__ StepState& state() const { return *reinterpret_cast<StepState*>(sharedMemory()); }
  __device__ std::byte* workspaceOf(int peer) const { return params_.workspaces[peer]; }
  __device__ RankState& rankStateOf(int peer) const {
    return *reinterpret_cast<RankState*>(workspaceOf(peer));
  }

  __device__ void setNumber(uint32_t number) { number_ = number; }

 private:
  const StepParams& params_;
  const CallCommon& call_;
  Traits traits_;
  uint32_t number_ = 0;
};

// The whole warp: the largest `valueOf(peer)`.
template <class ValueOf>
__device__ __forceinline__ uint32_t mostOfPeers(const StepContext& step, ValueOf valueOf) {
  uint32_t most = laneId() < step.ranks() ? valueOf(laneId()) : 0;
#pragma unroll 1
  for (int peer = kLanes + laneId(); step.has(kWide) && peer < step.ranks(); peer += kLanes)
    most = max<uint32_t>(most, valueOf(peer));
  return __reduce_max_sync(kAllLanes, most);
}

__device__ __forceinline__ uint64_t addTo(uint64_t& counter, uint64_t amount) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(&counter), static_cast<unsigned long long>(amount));
}

}  // namespace epccl::gpu
