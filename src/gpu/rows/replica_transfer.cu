// Copies owners' tensors to their replicas, or adds the replicas to their owners.
//
//   owner warps    take a tile of each of our experts, and its replicas in order. A replica in registered
//                  memory is written or read where it lies, and any other goes through the pair's ring.
//   holder warps   serve the other end of those rings, for the replicas that we hold
//
// An owner touches a holder's memory only between the holder's header and its own "finished" word, which the
// holder waits for. With masking nothing is offered, since an evicted owner might still write.
#include "gpu/channel/cursors.cuh"
#include "gpu/channel/pair_channel.cuh"
#include "gpu/device/teams.cuh"
#include "gpu/launch/instances.cuh"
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
  SharedArray<uint32_t> cursors;  // for each warp
  SharedArray<bool> agrees;       // [R] it is there, and has our tables
  // [R] from each header: our address of that rank's spare places, or 0. From another node, the items that
  // come.
  SharedArray<uint64_t> offers;
};

class ReplicaMover {
 public:
  __device__ ReplicaMover(const PairChannel& channel, const ReplicaTransferParams& params)
      : step_(channel.step()),
        channel_(channel),
        params_(params),
        call_(params.call),
        table_(call_.replicas, {params.table.get()}),
        transfers_(table_, step_.rank(), {params.transfers.get()}) {}

  // All threads.
  __device__ __forceinline__ void readTables(FoundFault& fault) const {
    table_.readOwners(WholeBlock{}, fault);
    table_.readReplicas(WholeBlock{}, call_.held, fault);
    transfers_.list(WholeBlock{});
  }

  // All threads. False if the call must stop.
  __device__ __forceinline__ bool exchangeHeaders(FoundFault& fault) const {
    if (blockIdx.x == 0) {
      fenceSystem();  // owners may use our spare places as soon as they have the header
      sendHeaders<Channel>(channel_, 0, [&](int peer) {
        if (isRemote(step_, peer))
          return ReaderFields{*table_.hash, itemsFor(peer), itemsFor(peer), call_.bytesOf(tiles() - 1)};
        const uint64_t ours = peer == step_.rank() ? reinterpret_cast<uint64_t>(call_.spare) : 0;
        return ReaderFields{*table_.hash, offersTo(peer) ? call_.registeredSpare.addressFor(peer) : ours};
      });
    }
    receiveHeaders<Channel>(channel_, {warpId(), kBlockWarps}, 0, [&](int peer, int field, uint32_t value) {
      if (field != kFieldCount) {
        takeWideField(&params_.offers[peer], field, value);
        fenceSystem();  // acquires what that header released
        return;
      }
      params_.agrees[peer] = value == *table_.hash && !isAbsent(step_, peer);
      if (value != *table_.hash && !isAbsent(step_, peer)) fault.note(FaultKind::kOtherTable, peer, 0);
    });
    if (blockGaveUp(step_)) return false;
    WholeBlock::forEach(masksRanks(step_) && !call_.adds() ? call_.replicas.entries() : 0, [&](int entry) {
      const int owner = transfers_.ownerOf(entry);
      if (owner != Transfers::kNone && isAbsent(step_, owner))
        fault.note(FaultKind::kReplicaLost, owner, entry);
    });
    return true;
  }

  // All threads.
  __device__ __forceinline__ void move() const {
    const bool holds = mostOfPeers(step_, [&](int peer) { return stagedFor(peer); }) != 0;
    const int owners = transfers_.sources() == 0 ? 0 : holds ? kBlockWarps / 2 : kBlockWarps;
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
    fenceSystem();  // orders what all blocks did, seen through their meeting, before the posts
#pragma unroll 1
    for (int peer = laneId(); peer < step_.ranks(); peer += kLanes) {
      if (!reaches(peer)) continue;
      // A holder that has given up waiting may have overwritten what we read.
      if (loadRelaxed(&step_.rankStateOf(peer).failed) != 0) failStep(step_, FaultKind::kAborted, peer);
      channel_.postHeader(peer, kFieldFinished, 0);
    }
#pragma unroll 1
    for (int first = 0; first < step_.ranks(); first += kLanes) {
      const int peer = first + laneId();
      const bool waits =
          peer < step_.ranks() && offersTo(peer) && params_.agrees[peer] && transfers_.heldFor(peer) != 0;
      const auto hasFinished = [&] {
        return isCurrent(step_, channel_.acquire(step_.map().header(step_.number(), peer, kFieldFinished)));
      };
      if (!await(step_, waits, peer, hasFinished)) return;
    }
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
  // The items of the replicas that we hold for that owner, if they take the ring.
  __device__ uint32_t stagedFor(int owner) const {
    return owner != step_.rank() && params_.agrees[owner] && !offersTo(owner)
               ? transfers_.heldFor(owner) * tiles()
               : 0;
  }
  __device__ PeerCursors cursors(Worker worker) const {
    return {worker, &params_.cursors[warpId() * PeerCursors::perWarp(step_.ranks())], false};
  }

  __device__ bool isDue(bool sends, int peer, uint32_t item) const {
    return sends ? channel_.reserve(peer, item) : channel_.poll(peer, item);
  }
  __device__ std::byte* cellOf(bool sends, int peer, uint32_t item) const {
    return sends ? channel_.outbound(peer, item) : const_cast<std::byte*>(channel_.inbound(peer, item));
  }
  // The whole warp, once it has filled or read the cell. A credit needs no fence: the loads have landed.
  __device__ __forceinline__ void handOn(bool sends, int peer, uint32_t item) const {
    __syncwarp();
    if (sends) fenceSystem();  // orders all lanes' stores to our ring before the post
    if (laneId() == 0)
      channel_.post(sends ? channel_.commit(peer, item) : PendingSignal{channel_.release(peer, item), item});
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

  // Consecutive replicas that we can reach go together, a lane for each.
  __device__ __forceinline__ bool serveReplicas(int local, uint32_t tile) const {
    const bool sends = !call_.adds();
#pragma unroll 1
    for (int place = transfers_.firstReplicaOf(local); place != Transfers::kNone;) {
      std::byte* replica = nullptr;
      int count = 0;
      int staged = Transfers::kNone;
      for (; place != Transfers::kNone && count < kLanes && staged == Transfers::kNone;
           place = transfers_.replicaAfter(place)) {
        const int holder = transfers_.holderOf(place);
        if (!params_.agrees[holder]) continue;
        if (sparesOf(holder) != nullptr) {
          if (laneId() == count++)
            replica = sparesOf(holder) + call_.offsetOf(transfers_.spareAt(place), tile);
          continue;
        }
        const uint32_t item = transfers_.itemOf(place, tile);
        if (!await(step_, laneId() == 0, holder, [&] { return isDue(sends, holder, item); })) return false;
        if (ballot(isEvicted(step_, holder)) != 0) {
          if (!sends && laneId() == 0) noteLoss(step_, holder);
          continue;
        }
        if (laneId() == count++) replica = cellOf(sends, holder, item);
        staged = place;
      }
      if (count == 0) break;
      std::byte* owned = call_.owned + call_.offsetOf(local, tile);
      if (sends) {
        copyTileTo(owned, replica, count, call_.bytesOf(tile),
                   staged != Transfers::kNone ? ringPolicy() : rowPolicy());
      } else {
        withFloats(call_.type, [&]<class Row>(Row /*tag*/) {
          addToTile<Row>(owned, replica, count, call_.bytesOf(tile));
        });
      }
      if (staged != Transfers::kNone)
        handOn(sends, transfers_.holderOf(staged), transfers_.itemOf(staged, tile));
    }
    return true;
  }

  __device__ __forceinline__ void serveAsHolder(Worker worker) const {
    const bool sends = call_.adds();
    pass(
        worker, sends, [&](int owner) { return stagedFor(owner); },
        [&](int owner, uint32_t item) {
          const Transfers::Piece piece = transfers_.pieceOf(owner, item);
          std::byte* ours = call_.spare + call_.offsetOf(piece.spare, piece.tile);
          std::byte* cell = cellOf(sends, owner, item);
          copyTileTo(sends ? ours : cell, sends ? cell : ours, 1, call_.bytesOf(piece.tile),
                     sends ? ringPolicy() : rowPolicy());
        });
  }

  // A link carries the items that its header has announced. Between ranks whose tables differ those pass,
  // empty and unread.
  __device__ __forceinline__ void discard(bool sends) const {
    const auto itemsOf = [&](int peer) -> uint32_t {
      if (!isRemote(step_, peer) || params_.agrees[peer] || isAbsent(step_, peer)) return 0;
      return sends ? itemsFor(peer) : static_cast<uint32_t>(params_.offers[peer]);
    };
    pass(Worker::of(0, 1), sends, itemsOf, [](int /*peer*/, uint32_t /*item*/) {});
  }

  // The whole warp calls `use(peer, item)` for each of its items, as their cells come due.
  template <class ItemsOf, class Use>
  __device__ __forceinline__ void pass(Worker worker, bool sends, ItemsOf itemsOf, Use use) const {
    cursors(worker).drain(
        step_, !sends, FromTheStart{}, itemsOf,
        [&](int peer, uint32_t item) { return isDue(sends, peer, item); },
        [&](uint32_t lanes, int peer, uint32_t item) {
          forEachLane(lanes, [&](int lane) {
            use(fromLane(peer, lane), fromLane(item, lane));
            handOn(sends, fromLane(peer, lane), fromLane(item, lane));
          });
        });
  }

  const StepContext& step_;
  const PairChannel& channel_;
  const ReplicaTransferParams& params_;
  const ReplicaTransferCall& call_;
  const PlaceTable table_;
  const Transfers transfers_;
};

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    replicaTransfer(const __grid_constant__ ReplicaTransferParams params) {
  StepContext step(params.step, params.call.common, kTraits);
  const PairChannel channel(step);
  const ReplicaMover mover(channel, params);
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
  arena.place(params.cursors, size_t{kBlockWarps} * PeerCursors::perWarp(comm.map.ranks));
  arena.place(params.agrees, comm.map.ranks);
  arena.place(params.offers, comm.map.ranks);
  ReplicaTransferKernels::launch(kernel, params, arena.used(),
                                 Grid::of(comm, where, call.common.tiling.tiles), where.stream);
}

}  // namespace epccl::gpu
