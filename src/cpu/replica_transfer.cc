// Copies owners' tensors to their replicas, or adds the replicas to their owners, through a ring for each
// pair.
#include <array>

#include "cpu/algorithms.h"
#include "cpu/channel/cursors.h"
#include "cpu/channel/direct.h"
#include "cpu/simd/row_kernels.h"
#include "cpu/step/header_exchange.h"
#include "protocol/balancing/transfers.h"

namespace epccl::cpu {
namespace {

class ReplicaTransfer {
 public:
  ReplicaTransfer(Step& step, const ReplicaTransferCall& call)
      : step_(step),
        call_(call),
        tableMemory_(PlaceTable::bytesFor(call.replicas)),
        listMemory_(Transfers::bytesFor(call.replicas)),
        table_(call.replicas, {tableMemory_.data()}),
        transfers_(table_, step.rank(), {listMemory_.data()}) {
    FoundFault fault;
    table_.readOwners(LoneThread{}, fault);
    table_.readReplicas(LoneThread{}, call.held, fault);
    transfers_.list(LoneThread{});
    step.faults().report(fault);
    if (transfers_.sources() != 0) replica_ = transfers_.firstReplicaOf(transfers_.source(0));
  }

  void exchangeHeaders() {
    sendHeaders(step_, [&](int peer) -> OutgoingHeader {
      return {.tail = {.count = *table_.hash, .wide = step_.isRemote(peer) ? itemsFor(peer) : 0},
              .linkItems = itemsFor(peer),
              .lastRecordBytes = call_.bytesOf(tiles() - 1)};
    });
    awaitHeaders(step_);
    for (int entry = 0; !call_.adds() && entry < call_.replicas.entries(); ++entry) {
      const int owner = transfers_.ownerOf(entry);
      if (owner != Transfers::kNone && step_.membership().isAbsent(owner))
        step_.faults().report({FaultKind::kReplicaLost, owner, entry});
    }
    for (int peer = 0; peer < step_.ranks(); ++peer) {
      if (peer == step_.rank() || step_.membership().isAbsent(peer)) continue;
      if (agreesWith(peer)) {
        open(holding_, peer, call_.adds(), transfers_.heldFor(peer) * tiles());
        continue;
      }
      step_.faults().report({FaultKind::kOtherTable, peer});
      if (!step_.isRemote(peer)) continue;
      // A link carries the items that its header has announced, so those pass, empty and unread.
      open(discarding_, peer, true, itemsFor(peer));
      open(discarding_, peer, false, static_cast<uint32_t>(headerOf(step_, peer).wide));
    }
  }

  void advance(Round& round) {
    serveAsOwner(round);
    advanceEach(step_, holding_, round, [&](const RingCursor& cursor) {
      const auto [spare, tile] = transfers_.pieceOf(cursor.peer, cursor.next);
      return pass(cursor.ring, cursor.next,
                  [&, tile = tile, ours = call_.spare + call_.offsetOf(spare, tile)](std::byte* cell) {
                    copyBytes(call_.adds() ? cell : ours, call_.adds() ? ours : cell, call_.bytesOf(tile),
                              Store::kCached);
                  });
    });
    advanceEach(step_, discarding_, round, [&](const RingCursor& cursor) {
      return pass(cursor.ring, cursor.next, [](std::byte* /*cell*/) {});
    });
  }

 private:
  uint32_t tiles() const { return call_.common.tiling.tiles; }
  uint32_t itemsFor(int peer) const {
    return (call_.adds() ? transfers_.heldFor(peer) : transfers_.givenTo(peer)) * tiles();
  }
  bool agreesWith(int peer) const {
    return !step_.membership().isAbsent(peer) && headerOf(step_, peer).count == *table_.hash;
  }
  Ring ringWith(int peer, bool sends) const {
    return sends ? ringBetween(step_, step_.rank(), peer) : ringBetween(step_, peer, step_.rank());
  }
  void open(std::vector<RingCursor>& cursors, int peer, bool sends, uint32_t items) const {
    if (items != 0) cursors.push_back({{peer, 0, items}, ringWith(peer, sends)});
  }

  // Lets `use` fill or read an item's cell. Gives the rank that must be awaited first, if any.
  template <class Use>
  int pass(const Ring& ring, uint32_t item, Use use) const {
    const bool sends = ring.writer() == step_.rank();
    const int peer = sends ? ring.reader() : ring.writer();
    if (step_.membership().isEvicted(peer) || !(sends ? ring.hasRoom(item) : ring.hasArrived(item)))
      return peer;
    use(ring.record(item));
    sends ? ring.announce(item) : ring.release(item);
    return Round::kNobody;
  }

  // One tile of one replica.
  void serveAsOwner(Round& round) {
    if (replica_ == Transfers::kNone) return;
    const int holder = transfers_.holderOf(replica_);
    const auto move = [&](std::byte* replica) {
      std::byte* owned = call_.owned + call_.offsetOf(transfers_.source(source_), tile_);
      if (!call_.adds()) return copyBytes(replica, owned, call_.bytesOf(tile_), Store::kCached);
      const std::array terms{Term{owned, 1.0F}, Term{replica, 1.0F}};
      rowKernels(call_.type).sum(owned, {terms, -0.0F}, call_.bytesOf(tile_), Store::kCached);
    };
    if (holder == step_.rank()) {
      move(call_.spare + call_.offsetOf(transfers_.spareAt(replica_), tile_));
    } else if (agreesWith(holder) &&
               pass(ringWith(holder, !call_.adds()), transfers_.itemOf(replica_, tile_), move) !=
                   Round::kNobody &&
               !step_.membership().givesUpOn(holder)) {
      return round.await(holder);
    }
    round.progressed = true;
    round.await(step_.rank());

    replica_ = transfers_.replicaAfter(replica_);
    if (replica_ != Transfers::kNone) return;
    source_ = (source_ + 1) % transfers_.sources();
    if (source_ != 0 || ++tile_ < tiles()) replica_ = transfers_.firstReplicaOf(transfers_.source(source_));
  }

  Step& step_;
  const ReplicaTransferCall& call_;
  std::vector<std::byte> tableMemory_;
  std::vector<std::byte> listMemory_;
  const PlaceTable table_;
  const Transfers transfers_;
  std::vector<RingCursor> holding_;
  std::vector<RingCursor> discarding_;

  // How far we have got as an owner.
  uint32_t tile_ = 0;
  int source_ = 0;
  int replica_ = Transfers::kNone;
};

}  // namespace

void runReplicaTransfer(Step& step, const ReplicaTransferCall& call) {
  ReplicaTransfer transfer(step, call);
  transfer.exchangeHeaders();
  step.pump([&](Round& round) { transfer.advance(round); });
}

}  // namespace epccl::cpu
