// Copies owners' tensors to their replicas, or adds the replicas to their owners.
//
//   owner warps    take a tile of each of our experts, and its replicas in order. A replica in registered
//                  memory is written or read where it lies, and any other goes through the pair's ring.
//   holder warps   serve the other end of those rings, for the replicas that we hold
//
// Tiles pass through registers. TMA copied them no faster, and its stages take the L1 cache that a sum's
// loads need in order to stay in flight. Each warp fences for its own tiles; a signal warp was no faster.
//
// An owner touches a holder's memory only between the holder's header and its own "finished" word, which the
// holder waits for. With masking nothing is offered, since an evicted owner might still write.
#include "gpu/channel/finishing.cuh"
#include "gpu/device/teams.cuh"
#include "gpu/launch/instances.cuh"
#include "gpu/rows/replica_rings.cuh"
#include "gpu/rows/replica_transfer.h"
#include "gpu/rows/tile_moves.cuh"
#include "gpu/step/scrubbing.cuh"
#include "gpu/step/step.cuh"
#include "protocol/balancing/transfers.h"

namespace epccl::gpu {
namespace {

struct ReplicaTransferParams {
  StepParams step;
  ReplicaTransferCall call;
  SharedArray<std::byte> table;
  SharedArray<std::byte> transfers;
  SharedArray<bool> agrees;  // [R] it is there, and has our tables
  // [R] from each header: our address of that rank's spare places, or 0. From another node, the items that
  // come.
  SharedArray<uint64_t> offers;
  SharedArray<uint32_t> work;  // [R] as an owner: how often each rank reads or writes an expert
  ReplicaRings::Params rings;
};

class ReplicaMover {
 public:
  __device__ ReplicaMover(const PairChannel& channel, const ReplicaTransferParams& params)
      : step_(channel.step()),
        channel_(channel),
        params_(params),
        call_(params.call),
        table_(call_.replicas, {params.table.get()}),
        transfers_(table_, step_.rank(), {params.transfers.get()}),
        rings_(channel, params.rings) {}

  // All threads. A __syncthreads() must follow.
  __device__ __forceinline__ void readTables(FoundFault& fault) const {
#pragma unroll 1
    for (int rank = threadIdx.x; rank < step_.ranks(); rank += kBlockThreads) params_.work[rank] = 0;
    table_.readOwners(WholeBlock{}, fault);
    table_.readReplicas(WholeBlock{}, call_.held, fault);
    transfers_.list(WholeBlock{});
#pragma unroll 1
    for (int place = threadIdx.x; place < call_.replicas.places(); place += kBlockThreads) {
      const int expert = table_.expertAt[place];
      if (expert == PlaceTable::kNone || !table_.hasReplicas(expert)) continue;
      const int home = table_.home[expert];
      WholeBlock::add(params_.work[call_.replicas.rankAt(home)], place == home && call_.adds() ? 2 : 1);
    }
  }

  // All threads. False if the call must stop.
  __device__ __forceinline__ bool exchangeHeaders(FoundFault& fault) const {
    if (blockIdx.x == 0) {
      // Owners may use our spare places as soon as they have the header.
      if (call_.registeredSpare.exists()) fenceSystem();
      sendHeaders<Channel>(channel_, 0, [&](int peer) {
        if (isRemote(step_, peer))
          return ReaderFields{*table_.hash, itemsFor(peer), itemsFor(peer), call_.bytesOf(tiles() - 1)};
        const uint64_t ours = peer == step_.rank() ? reinterpret_cast<uint64_t>(call_.spare) : 0;
        return ReaderFields{*table_.hash, offersTo(peer) ? call_.registeredSpare.addressFor(peer) : ours};
      });
    }
    bool isOffered = false;
    receiveHeaders<Channel>(channel_, {warpId(), kBlockWarps}, 0, [&](int peer, int field, uint32_t value) {
      if (field != kFieldCount) {
        takeWideField(&params_.offers[peer], field, value);
        isOffered |= value != 0 && transfers_.givenTo(peer) != 0;
        return;
      }
      params_.agrees[peer] = value == *table_.hash && !isAbsent(step_, peer);
      if (value != *table_.hash && !isAbsent(step_, peer)) fault.note(FaultKind::kOtherTable, peer, 0);
    });
    if (isOffered) fenceSystem();  // acquires what those headers released
    if (blockGaveUp(step_)) return false;
    WholeBlock::forEach(masksRanks(step_) && !call_.adds() ? call_.replicas.entries() : 0, [&](int entry) {
      const int owner = transfers_.ownerOf(entry);
      if (owner != Transfers::kNone && isAbsent(step_, owner))
        fault.note(FaultKind::kReplicaLost, owner, entry);
    });
    return true;
  }

  // All threads.
  __device__ __forceinline__ void move() {
    rings_.divide([&](int peer) { return call_.adds() ? stagedFor(peer) != 0 : isStagedAt(peer); });
    const int owners = ownerWarps();
    if (warpId() < owners) {
      serveAsOwner(Worker::of(warpId(), owners));
    } else {
      serveAsHolder(Worker::of(warpId() - owners, kBlockWarps - owners));
    }
    if (spansNodes(step_) && warpId() < 2) discard(warpId() == 0);
    if (warpId() == kBlockWarps - 1) scrub(step_);
  }

  // All threads.
  __device__ __forceinline__ void finish() const {
    const bool reachedAny = mostOfPeers(step_, [&](int peer) { return reaches(peer); }) != 0;
    if ((reachedAny && !meetAllBlocks(step_)) || !channel_.close() || blockIdx.x != 0 || warpId() != 0)
      return;
    // Orders what all blocks did, seen through their meeting, before the posts.
    if (reachedAny) fenceSystem();
#pragma unroll 1
    for (int peer = laneId(); peer < step_.ranks(); peer += kLanes) {
      if (!reaches(peer)) continue;
      if (hasStoppedWaiting(step_, peer)) failStep(step_, FaultKind::kAborted, peer);
      channel_.postHeader(peer, kFieldFinished, 0);
    }
    awaitFinished(channel_, [&](int owner) {
      return offersTo(owner) && params_.agrees[owner] && transfers_.heldFor(owner) != 0;
    });
  }

 private:
  __device__ uint32_t tiles() const { return step_.tiling().tiles; }
  __device__ uint32_t itemsFor(int peer) const {
    return (call_.adds() ? transfers_.heldFor(peer) : transfers_.givenTo(peer)) * tiles();
  }
  __device__ bool offersTo(int peer) const {
    return call_.registeredSpare.exists() && !masksRanks(step_) && peer != step_.rank() &&
           !isRemote(step_, peer);
  }
  // Null unless we can reach that rank's spare places.
  __device__ std::byte* sparesOf(int peer) const {
    return isRemote(step_, peer) ? nullptr : reinterpret_cast<std::byte*>(params_.offers[peer]);
  }
  __device__ bool reaches(int peer) const {
    return peer != step_.rank() && params_.agrees[peer] && sparesOf(peer) != nullptr &&
           transfers_.givenTo(peer) != 0;
  }
  // Whether replicas of our experts take the ring to that holder.
  __device__ bool isStagedAt(int holder) const {
    return params_.agrees[holder] && sparesOf(holder) == nullptr && transfers_.givenTo(holder) != 0;
  }
  // The items of the replicas that we hold for that owner, if they take the ring.
  __device__ uint32_t stagedFor(int owner) const {
    return owner != step_.rank() && params_.agrees[owner] && !offersTo(owner)
               ? transfers_.heldFor(owner) * tiles()
               : 0;
  }

  // The whole warp. A block's warps go to its two roles by their work. A step ends only with its busiest
  // owner, so the others keep fewer tiles in flight, and leave that one the links and the memory that they
  // share. A copy's stores wait for nothing, so it needs fewer warps than a sum, and more slow it down.
  __device__ __forceinline__ int ownerWarps() const {
    const uint32_t most = call_.adds() ? kBlockWarps : kBlockWarps * 3 / 4;
    const uint32_t fewest = call_.adds() ? kBlockWarps / 4 : kBlockWarps / 8;
    const uint32_t asOwner = params_.work[step_.rank()];
    if (asOwner == 0) return 0;
    const uint32_t asHolder =
        WholeWarp::sum(step_.ranks(), [&](int owner) { return stagedFor(owner); }) / tiles() * 2;
    const uint32_t busiest = mostOfPeers(step_, [&](int owner) { return params_.work[owner]; });
    const uint32_t share = ceilDiv(most * asOwner, max(busiest, asOwner + asHolder));
    return static_cast<int>(min(max(share, fewest), kBlockWarps - (asHolder != 0 ? fewest : 0)));
  }

  __device__ bool isDue(bool sends, int peer, uint32_t item, Arrival& arrival) const {
    if (sends) return rings_.reserve(peer, item);
    arrival = rings_.poll(peer, item);
    return arrival.hasCome;
  }
  __device__ std::byte* cellOf(bool sends, int peer, uint32_t item, Arrival arrival) const {
    return sends ? rings_.outbound(peer, item) : const_cast<std::byte*>(rings_.inbound(peer, item, arrival));
  }
  // The whole warp, once it has filled or read the cells of the lanes that have a `peer`. A credit needs no
  // fence: the loads have landed.
  __device__ __forceinline__ void handOn(bool sends, int peer, uint32_t item) const {
    __syncwarp();
    if (sends) fenceSystem();  // orders all lanes' stores to our rings before the posts
    if (peer >= 0)
      channel_.post(sends ? rings_.commit(peer, item) : PendingSignal{rings_.release(peer, item), item});
  }

  __device__ __forceinline__ void serveAsOwner(Worker worker) const {
#pragma unroll 1
    for (uint32_t tile = worker.index; tile < tiles(); tile += worker.count) {
#pragma unroll 1
      for (int source = 0; source < transfers_.sources(); ++source) {
        if (!serveReplicas(transfers_.source(source), tile)) return;
      }
    }
  }

  // Deals the replicas from `place` on to the lanes, and gives each its own. Two that take the same ring do
  // not go together, since it may have only one cell.
  __device__ __forceinline__ int deal(int& place) const {
    int mine = Transfers::kNone;
    int count = 0;
#pragma unroll 1
    for (int previous = -1; place != Transfers::kNone && count < kLanes;
         place = transfers_.replicaAfter(place)) {
      const int holder = transfers_.holderOf(place);
      if (holder == previous && sparesOf(holder) == nullptr) break;
      if (params_.agrees[holder] && laneId() == count++) mine = place;
      previous = holder;
    }
    return mine;
  }

  __device__ __forceinline__ bool serveReplicas(int local, uint32_t tile) const {
    const bool sends = !call_.adds();
    std::byte* owned = call_.owned + call_.offsetOf(local, tile);
#pragma unroll 1
    for (int place = transfers_.firstReplicaOf(local); place != Transfers::kNone;) {
      const int mine = deal(place);
      const int holder = mine != Transfers::kNone ? transfers_.holderOf(mine) : -1;
      std::byte* replica = holder >= 0 ? sparesOf(holder) : nullptr;
      bool staged = holder >= 0 && replica == nullptr;
      if (replica != nullptr) replica += call_.offsetOf(transfers_.spareAt(mine), tile);
      const uint32_t item = staged ? transfers_.itemOf(mine, tile) : 0;
      const bool anyStaged = ballot(staged) != 0;
      if (anyStaged) {
        Arrival arrival;
        if (!await(step_, staged, holder, [&] { return isDue(sends, holder, item, arrival); })) return false;
        if (staged && isEvicted(step_, holder)) {
          if (!sends) noteLoss(step_, holder);
          staged = false;
        }
        if (staged) replica = cellOf(sends, holder, item, arrival);
      }
      const uint32_t lanes = ballot(replica != nullptr);
      if (lanes == 0) continue;
      if (sends) {
        copyTileTo(owned, replica, lanes, call_.bytesOf(tile), anyStaged ? ringPolicy() : rowPolicy());
      } else {
        withFloats(call_.type, [&]<class Row>(Row /*tag*/) {
          addToTile<Row>(owned, replica, lanes, call_.bytesOf(tile));
        });
      }
      if (anyStaged) handOn(sends, staged ? holder : -1, item);
    }
    return true;
  }

  __device__ __forceinline__ void serveAsHolder(Worker worker) const {
    const bool sends = call_.adds();
    const uint32_t held = transfers_.held();
#pragma unroll 1
    for (uint32_t index = worker.index; index < held * tiles(); index += worker.count) {
      const uint32_t tile = index / held;
      const int spare = transfers_.heldSpare(index % held);
      const int owner = transfers_.ownerOfSpare(spare);
      if (stagedFor(owner) == 0) continue;
      std::byte* ours = call_.spare + call_.offsetOf(spare, tile);
      const auto copy = [&](std::byte* cell) {
        copyTileTo(sends ? ours : cell, sends ? cell : ours, 1, call_.bytesOf(tile),
                   sends ? ringPolicy() : rowPolicy());
      };
      if (!pass(sends, owner, transfers_.itemOfSpare(spare, tile), copy)) return;
    }
  }

  // A link carries the items that its header has announced. Between ranks whose tables differ those pass,
  // empty and unread.
  __device__ __forceinline__ void discard(bool sends) const {
#pragma unroll 1
    for (int peer = 0; peer < step_.ranks(); ++peer) {
      if (!isRemote(step_, peer) || params_.agrees[peer] || isAbsent(step_, peer)) continue;
      const uint32_t items = sends ? itemsFor(peer) : static_cast<uint32_t>(params_.offers[peer]);
#pragma unroll 1
      for (uint32_t item = blockIdx.x; item < items; item += gridDim.x) {
        if (!pass(sends, peer, item, [](std::byte* /*cell*/) {})) return;
      }
    }
  }

  // The whole warp waits for an item's cell, and lets `use(cell)` fill or read it. False if the call must
  // stop.
  template <class Use>
  __device__ __forceinline__ bool pass(bool sends, int peer, uint32_t item, Use use) const {
    Arrival arrival;
    if (!await(step_, laneId() == 0, peer, [&] { return isDue(sends, peer, item, arrival); })) return false;
    if (ballot(isEvicted(step_, peer)) != 0) {
      if (!sends && laneId() == 0) noteLoss(step_, peer);
      return true;
    }
    use(fromLane(cellOf(sends, peer, item, arrival), 0));
    handOn(sends, laneId() == 0 ? peer : -1, item);
    return true;
  }

  const StepContext& step_;
  const PairChannel& channel_;
  const ReplicaTransferParams& params_;
  const ReplicaTransferCall& call_;
  const PlaceTable table_;
  const Transfers transfers_;
  ReplicaRings rings_;
};

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    replicaTransfer(const __grid_constant__ ReplicaTransferParams params) {
  gridDependencyWait();
  StepContext step(params.step, params.call.common, kTraits);
  const PairChannel channel(step);
  ReplicaMover mover(channel, params);
  FoundFault fault;
  if (enterStep(step, nullptr, [&] { mover.readTables(fault); }) && mover.exchangeHeaders(fault)) {
    if (fault.found()) reportFault(step, fault.kind, fault.a, fault.b);
    mover.move();
    mover.finish();
  }
  __syncthreads();
  leaveStep(step);
}

struct ReplicaTransferCode {
  template <Traits kTraits>
  static auto kernel() {
    return replicaTransfer<kTraits>;
  }
};
using ReplicaTransferKernels =
    Instances<Algorithm::kReplicaTransfer, ReplicaTransferParams, ReplicaTransferCode>;

}  // namespace

void preloadReplicaTransfer(uint32_t sharedBytes) { ReplicaTransferKernels::preload(sharedBytes); }

void launchReplicaTransfer(KernelId kernel, const DeviceComm& comm, const ReplicaTransferCall& call,
                           const Launch& where) {
  SharedArena arena(comm.sharedBytes);
  ReplicaTransferParams params{.step = StepParams::make(comm, call.common.tiling, arena), .call = call};
  arena.place(params.table, PlaceTable::bytesFor(call.replicas));
  arena.place(params.transfers, Transfers::bytesFor(call.replicas));
  arena.place(params.agrees, comm.map.ranks);
  arena.place(params.offers, comm.map.ranks);
  arena.place(params.work, comm.map.ranks);
  params.rings.place(comm.map, call.common.tiling, arena);
  ReplicaTransferKernels::launch(kernel, params, arena.used(),
                                 Grid::of(comm, where, call.common.tiling.tiles), where.stream,
                                 earlyOn(comm));
}

}  // namespace epccl::gpu
