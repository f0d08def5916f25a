// Turns experts into places. epcclBalance is one kernel:
//
//   1  each block counts its slots by expert, and the blocks add their counts up
//   2  the rank sends that sum to every peer: as signals, or else as one item
//   3  every block of every rank makes the same plan from all the sums, which saves passing it round
//   4  each block places its slots
//
// epcclRebalance has no slots, and epcclReroute, which is one block, has no peers and no plan to make.
#include "gpu/channel/pair_channel.cuh"
#include "gpu/device/teams.cuh"
#include "gpu/launch/instances.cuh"
#include "gpu/routing/balance.h"
#include "gpu/routing/slot_placer.cuh"
#include "gpu/step/scrubbing.cuh"
#include "gpu/step/step.cuh"
#include "protocol/balancing/planner.h"
#include "protocol/balancing/shares.h"

namespace epccl::gpu {
namespace {

struct BalanceParams {
  StepParams step;
  BalanceCall call;
  Divisor experts;
  SlotPlacer::Params placer;
  SharedArray<std::byte> table;
  SharedArray<std::byte> planner;
  SharedArray<uint32_t> loads;             // [E] the block's, then the rank's, then all ranks'
  SharedArray<uint32_t> firstRows;         // [E] the number of the block's first slot for each
  SharedArray<const uint32_t*> peerLoads;  // [R] zeros for this rank, and for those that are lost
};

__device__ __forceinline__ int16_t nodeOf(const BalanceCall& call, int rank) {
  return static_cast<int16_t>(call.nodeOfRank != nullptr ? call.nodeOfRank[rank] : 0);
}

// All threads call all of this.
class BlockBalancer {
 public:
  __device__ BlockBalancer(const PairChannel& channel, const BalanceParams& params, FoundFault& fault)
      : step_(channel.step()),
        channel_(channel),
        params_(params),
        call_(params.call),
        fault_(fault),
        table_(call_.replicas, {params.table.get()}),
        placer_(call_, params.placer, fault) {}

  // It needs no step. A __syncthreads() must follow.
  __device__ __forceinline__ void prepare() const {
    placer_.count();
#pragma unroll 1
    for (int rank = threadIdx.x; rank < step_.ranks(); rank += kBlockThreads)
      table_.node[rank] = nodeOf(call_, rank);
    table_.readOwners(kBlock, fault_);
    if (readsTable()) table_.readReplicas(kBlock, nullptr, fault_);
  }

  __device__ __forceinline__ void run() {
    if (!sumOverBlocks()) return;
    sendLoads();
    if (!sumOverRanks()) return;
    plan();
    placer_.place(table_, [&](int expert) { return static_cast<int32_t>(params_.firstRows[expert]); });
    if (fault_.found()) reportFault(step_, fault_.kind, fault_.a, fault_.b);
    if (warpId() == kBlockWarps - 1) scrub(step_);
    channel_.close();
  }

 private:
  static constexpr WholeBlock kBlock{};
  static constexpr WholeWarp kWarp{};

  __device__ int experts() const { return call_.replicas.experts; }
  // All ranks choose the same kernel. The plain one sends its loads as the counts behind a header.
  __device__ bool stagesLoads() const { return step_.has(kNetwork); }
  __device__ bool rebalances() const {
    return step_.has(kRowOptions) && call_.kind() == Balancing::kRebalance;
  }
  __device__ bool readsTable() const { return masksRanks(step_) || rebalances(); }
  __device__ static Readers allWarps() { return {warpId(), kBlockWarps}; }

  // Waits for E signals from each of `parts`, and adds them up. Those before `ours` come before our slots.
  template <class AddressOf>
  __device__ __forceinline__ bool addSignals(uint32_t parts, uint32_t ours, AddressOf addressOf) const {
    gather(
        channel_, allWarps(), parts * experts(),
        [&](uint32_t index) {
          const uint32_t part = index / params_.experts;
          return part != ours ? addressOf(part, index % params_.experts) : WordAddress{0, 0};
        },
        [&](uint32_t index, uint32_t count) {
          atomicAdd(&params_.loads[index % params_.experts], count);
          if (index / params_.experts < ours) atomicAdd(&params_.firstRows[index % params_.experts], count);
        });
    return !blockGaveUp(step_);
  }

  // A signal needs no fence. This step has no credits, so the blocks' counts take the place of those.
  __device__ __forceinline__ bool sumOverBlocks() const {
    const auto signalOf = [&](uint32_t block, uint32_t expert) {
      const uint32_t index = block * experts() + expert;
      return WordAddress{static_cast<uint32_t>(step_.rank()),
                         step_.map().credit(step_.number(), 0, 0) + index * uint32_t{sizeof(Signal)}};
    };
    kBlock.forEach(experts(), [&](int expert) {
      const uint32_t count =
          rebalances() ? packGivenLoad(call_, expert, fault_) : placer_.sumOverWarps(expert);
      if (gridDim.x > 1) postToSelf(step_, signalOf(blockIdx.x, expert).offset, count);
      params_.loads[expert] = count;
      params_.firstRows[expert] = 0;
    });
    if (blockIdx.x == 0)
      sendHeaders<Channel>(channel_, 0, [&](int /*peer*/) { return ReaderFields{*table_.hash, 0, 1}; });
    return addSignals(gridDim.x, blockIdx.x, signalOf);
  }

  // The blocks take the peers in turn.
  __device__ __forceinline__ void sendLoads() const {
    const auto isSentTo = [&](int peer) { return peer != step_.rank() && !isEvicted(step_, peer); };
    kBlock.forEach(experts(), [&](int expert) {
      const uint32_t load = params_.loads[expert];
#pragma unroll 1
      for (int peer = blockIdx.x; peer < step_.ranks(); peer += gridDim.x) {
        if (!isSentTo(peer)) continue;
        if (stagesLoads()) {
          reinterpret_cast<uint32_t*>(channel_.outbound(peer, 0))[expert] = load;
        } else {
          channel_.postCount(peer, expert, load);
        }
      }
      if (blockIdx.x == gridDim.x - 1 && call_.addedLoad != nullptr)
        addTo(reinterpret_cast<uint64_t&>(call_.addedLoad[expert]), load);
    });
    if (!stagesLoads() || warpId() != kBlockWarps - 1 || static_cast<int>(blockIdx.x) >= step_.ranks())
      return;
    fenceSystem();  // orders the block's stores to our rings, seen through the barrier, before the posts
#pragma unroll 1
    for (int peer = blockIdx.x + laneId() * gridDim.x; peer < step_.ranks(); peer += kLanes * gridDim.x) {
      if (isSentTo(peer)) channel_.post(channel_.commit(peer, 0));
    }
  }

  __device__ __forceinline__ bool sumOverRanks() {
    bool differs = false;
    receiveHeaders<Channel>(channel_, allWarps(), 0, [&](int peer, int field, uint32_t value) {
      if (field != kFieldCount || value == *table_.hash || isAbsent(step_, peer)) return;
      differs = true;
      fault_.note(FaultKind::kOtherTable, peer, 0);
    });
    if (blockGaveUp(step_)) return false;
    tablesDiffer_ = readsTable() && __syncthreads_or(differs) != 0;
    if (stagesLoads()) return awaitStagedLoads() && addStagedLoads();
    return addSignals(step_.ranks(), step_.rank(), [&](uint32_t peer, uint32_t expert) {
      return WordAddress{peer, step_.map().count(step_.number(), peer, expert)};
    });
  }

  __device__ __forceinline__ bool awaitStagedLoads() const {
#pragma unroll 1
    for (int first = warpId() * kLanes; first < step_.ranks(); first += kBlockThreads) {
      const int peer = first + laneId();
      const bool isPeer = peer < step_.ranks() && peer != step_.rank();
      const bool sends = isPeer && !isAbsent(step_, peer);
      if (!await(step_, sends, peer, [&] { return channel_.poll(peer, 0); })) break;
      if (peer >= step_.ranks()) continue;
      const bool hasSent = sends && !isEvicted(step_, peer);
      if (sends && !hasSent) noteLoss(step_, peer);
      if (isPeer && !hasSent) table_.node[peer] = PlaceTable::kNone;
      params_.peerLoads[peer] = reinterpret_cast<const uint32_t*>(
          hasSent ? channel_.inbound(peer, 0) : step_.own() + step_.map().zerosOffset);
    }
    return !blockGaveUp(step_);
  }

  __device__ __forceinline__ bool addStagedLoads() const {
    kBlock.forEach(experts(), [&](int expert) {
      uint64_t load = unpackLoad(params_.loads[expert]);
      uint32_t before = 0;
#pragma unroll 8
      for (int peer = 0; peer < step_.ranks(); ++peer) {
        const uint32_t word = params_.peerLoads[peer][expert];
        load += unpackLoad(word);
        before += peer < step_.rank() ? word : 0;
      }
      params_.loads[expert] = rebalances() ? packLoad(load) : static_cast<uint32_t>(load);
      params_.firstRows[expert] += before;
    });
    // An evicted rank may have read anything.
    return !masksRanks(step_) || __syncthreads_or(threadIdx.x == 0 && failIfEvicted(step_)) == 0;
  }

  __device__ __forceinline__ void plan() const {
    const Planner planner(table_, params_.loads.get(), {params_.planner.get()});
    if (readsTable())
      planner.keep(kBlock,
                   [&](int expert) { return !tablesDiffer_ && (rebalances() || planner.isOrphan(expert)); });
    if (rebalances()) {
      if (warpId() == 0) planner.rebalance(kWarp);
    } else {
      planner.start(kBlock, readsTable());
      if (readsTable()) {
        if (warpId() == 0) planner.adoptOrphans(kWarp);
        __syncthreads();
      }
#pragma unroll 1
      for (int node = uniformWarpId(); node < (spansNodes(step_) ? step_.ranks() : 1); node += kBlockWarps)
        planner.balance(kWarp, node);
    }
    __syncthreads();
    if (blockIdx.x == gridDim.x - 1) planner.write(kBlock, rebalances());
  }

  const StepContext& step_;
  const PairChannel& channel_;
  const BalanceParams& params_;
  const BalanceCall& call_;
  FoundFault& fault_;
  const PlaceTable table_;
  const SlotPlacer placer_;
  bool tablesDiffer_ = false;
};

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    balanceKernel(const __grid_constant__ BalanceParams params) {
  pinSharedMemory();
  gridDependencyWait();
  StepContext step(params.step, params.call.common, kTraits);
  const PairChannel channel(step);
  FoundFault fault;
  BlockBalancer balancer(channel, params, fault);
  if (enterStep(step, nullptr, [&] { balancer.prepare(); })) balancer.run();
  __syncthreads();
  leaveStep(step);
}

struct BalanceCode {
  template <Traits kTraits>
  static auto kernel() {
    return balanceKernel<kTraits>;
  }
};
using BalanceKernels = Instances<Algorithm::kBalance, BalanceParams, BalanceCode>;

struct RerouteParams {
  BalanceCall call;
  int32_t rank;
  const int32_t* masks;  // [R]; null without masking
  StatusBlock* status;
  SlotPlacer::Params placer;
  SharedArray<std::byte> table;
  SharedArray<std::byte> shares;
  SharedArray<uint32_t> rows;  // [E]
};

__global__ void __launch_bounds__(kBlockThreads, 1)
    rerouteKernel(const __grid_constant__ RerouteParams params) {
  constexpr WholeBlock kBlock{};
  const BalanceCall& call = params.call;
  FoundFault fault;
  const PlaceTable table(call.replicas, {params.table.get()});
  const SlotPlacer placer(call, params.placer, fault);
  placer.count();
  table.readOwners(kBlock, fault);
  table.readReplicas(kBlock, nullptr, fault);
  kBlock.forEach(max(call.replicas.ranks, call.replicas.experts), [&](int index) {
    if (index < call.replicas.ranks) {
      const bool isMasked = params.masks != nullptr && loadRelaxed(&params.masks[index]) != kMaskClear;
      table.node[index] = isMasked ? PlaceTable::kNone : nodeOf(call, index);
    }
    if (index >= call.replicas.experts) return;
    params.rows[index] = placer.sumOverWarps(index);
    if (call.addedLoad != nullptr) call.addedLoad[index] += params.rows[index];
    if (index == 0) *table.hash = 0;  // from here on, whether a thread has reported
  });
  Shares(table, params.rank, {params.shares.get()}).split(kBlock, params.rows.get(), fault);
  placer.place(table, [](int /*expert*/) { return 0; });

  Fault& kept = params.status->recoverable;
  if (fault.found() && atomicExch(table.hash, 1U) == 0 &&
      loadAcquire(kindOf(kept)) == static_cast<uint32_t>(FaultKind::kNone))
    recordFault(kept, {fault.kind, kNoStep, Operation::kAllToAllv, 0, fault.a, fault.b});
}

}  // namespace

void preloadBalance(uint32_t sharedBytes) {
  BalanceKernels::preload(sharedBytes);
  check(loadKernel(rerouteKernel, sharedBytes), "loading a kernel");
}

void launchBalance(KernelId kernel, const DeviceComm& comm, const BalanceCall& call, const Launch& where) {
  const Replicas& shape = call.replicas;
  // Blocks come in pairs, and each reads all others' counts, for which there must be signals. Few slots, or
  // none, take one block.
  constexpr int64_t kMostBlocks = 16;
  const int64_t room = min<int64_t>(kMostBlocks, shape.ranks * comm.map.mailboxDepth / shape.experts);
  const int64_t wanted = ceilDiv<int64_t>(call.in.tokens * call.topk, kBlockThreads * SlotPlacer::kBatch);
  const Grid grid = Grid::of(comm, where, min(wanted, room) / 2 * 2);
  SharedArena arena(comm.sharedBytes);
  BalanceParams params{.step = StepParams::make(comm, call.common.tiling, arena),
                       .call = call,
                       .experts = Divisor(shape.experts)};
  arena.place(params.table, PlaceTable::bytesFor(shape));
  arena.place(params.planner, Planner::bytesFor(shape));
  arena.place(params.loads, shape.experts);
  arena.place(params.peerLoads, shape.ranks);
  arena.place(params.firstRows, roundUp(shape.experts, 4));
  params.placer.place(call, grid.blocks, arena);
  BalanceKernels::launch(kernel, params, arena.used(), grid, where.stream, earlyOn(comm));
}

void launchReroute(const DeviceComm& comm, const BalanceCall& call, cudaStream_t stream) {
  const auto* masks = reinterpret_cast<const int32_t*>(comm.own + comm.map.maskOffset);
  SharedArena arena(comm.sharedBytes);
  RerouteParams params{
      .call = call, .rank = comm.rank, .masks = comm.map.masking ? masks : nullptr, .status = comm.status};
  arena.place(params.table, PlaceTable::bytesFor(call.replicas));
  arena.place(params.shares, Shares::bytesFor(call.replicas));
  arena.place(params.rows, roundUp(call.replicas.experts, 4));
  params.placer.place(call, 1, arena);
  check(launchKernel(rerouteKernel, 1, kBlockThreads, arena.used(), stream, params), "launching a kernel");
}

}  // namespace epccl::gpu
