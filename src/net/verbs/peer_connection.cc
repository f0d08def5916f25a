#include "net/verbs/peer_connection.h"

#include <algorithm>

#include "base/error.h"
#include "net/verbs/connection_info.h"

namespace epccl::net::verbs {

MeshLine::MeshLine(const Shared& shared, int peer, Watched& watched)
    : shared_(shared),
      local_(shared.endpoint),
      pages_(size_t{2} * local_.pairCount * shared.depth * kFragmentBytes / sizeof(Page) + 1),
      pagesRegion_(
          shared.port.adapter->pin({pages_.data(), pages_.size() * sizeof(Page)}, IBV_ACCESS_LOCAL_WRITE)) {
  lanes_.reserve(local_.pairCount);
  for (uint32_t lane = 0; lane < local_.pairCount; ++lane) {
    const QueuePair::Shape shape{static_cast<uint32_t>(peer * kMostQueuePairs + lane), shared.depth,
                                 shared.depth, IBV_ACCESS_REMOTE_WRITE};
    lanes_.push_back({QueuePair(shared.port, shared.completions, &watched, shape)});
    local_.pairNumbers[lane] = lanes_.back().pair.number();
  }
}

// A pair holds `depth` at most, so a fragment's place is free when its turn comes again.
ibv_sge MeshLine::fragment(bool receives, uint64_t number) const {
  const uint64_t places = lanes_.size() * shared_.depth;
  const uint64_t place = (receives ? places : 0) + number % places;
  return {reinterpret_cast<uintptr_t>(pages_.data()) + place * kFragmentBytes, kFragmentBytes,
          pagesRegion_->lkey};
}

void MeshLine::connect(const Endpoint& remote, const SocketAddress& address) {
  checkReachable(shared_.port, local_, remote, address);
  remote_ = remote;
  while (lanes_.size() > remote.pairCount) lanes_.pop_back();
  for (uint64_t number = 0; number < lanes_.size() * shared_.depth; ++number) {
    ibv_sge buffer = fragment(true, number);
    lanes_[number % lanes_.size()].pair.postReceive(&buffer);
  }
  for (size_t lane = 0; lane < lanes_.size(); ++lane) {
    lanes_[lane].pair.connect(local_, remote_, remote_.pairNumbers[lane], shared_.retries);
  }
}

void MeshLine::probe(size_t offset) {
  for (Lane& lane : lanes_) postWrite(lane.pair, 0, offset, mtuBytes(IBV_MTU_4096), true);
}

void MeshLine::put(size_t from, size_t to, size_t bytes) { backlog_.push_back({from, to, bytes}); }
void MeshLine::note(std::string_view note) { backlog_.push_back({.note = std::string(note)}); }

void MeshLine::postWrite(QueuePair& pair, size_t from, size_t to, uint32_t bytes, bool signal) {
  ibv_sge source{local_.tableAddress + from, bytes, shared_.localKey};
  ibv_send_wr work{.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
  work.wr.rdma = {remote_.tableAddress + to, remote_.tableKey};
  pair.post(work, !shared_.onGpu, signal, &unfinished_);
  ++unfinished_;
}

// True if that was the last of the work.
bool MeshLine::issueOne(Work& work, QueuePair& pair) {
  if (work.bytes != 0) {
    const uint32_t bytes = std::min<uint64_t>({work.bytes, local_.largestPiece, remote_.largestPiece});
    // The completion of the send that follows covers it, if one does.
    postWrite(pair, work.from, work.to, bytes, backlog_.size() == 1);
    work = {work.from + bytes, work.to + bytes, work.bytes - bytes};
    return work.bytes == 0;
  }
  ibv_sge source = fragment(false, fragmentsSent_++);
  source.length = work.note.copy(reinterpret_cast<char*>(source.addr), kFragmentBytes, work.from);
  work.from += source.length;
  const bool ends = work.from == work.note.size();
  ibv_send_wr send{.sg_list = &source,
                   .num_sge = source.length != 0 ? 1 : 0,
                   .opcode = ends ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM};
  pair.post(send, true, true, &unfinished_);
  ++unfinished_;
  return ends;
}

bool MeshLine::issue() {
  bool moved = false;
  for (; !backlog_.empty(); moved = true) {
    QueuePair& pair = lanes_[fragmentsSent_ % lanes_.size()].pair;
    if (!pair.hasRoom()) break;
    if (issueOne(backlog_.front(), pair)) backlog_.pop_front();
  }
  return moved;
}

void MeshLine::complete(const ibv_wc& completion) {
  Lane& lane = lanes_[indexOf(completion) % kMostQueuePairs];
  if ((completion.opcode & IBV_WC_RECV) == 0) return lane.pair.retire(completion.wr_id);
  if (completion.opcode != IBV_WC_RECV)
    fail(ncclRemoteError, "it wrote with immediate data, as no mesh does");
  lane.arrivals.push_back({completion.byte_len, (completion.wc_flags & IBV_WC_WITH_IMM) == 0});
}

void MeshLine::deliver(int peer, RmaEndpoint::Handler& handler) {
  for (;;) {
    Lane& lane = lanes_[fragmentsTaken_ % lanes_.size()];
    if (lane.arrivals.empty()) return;
    const Arrival arrival = lane.arrivals.front();
    lane.arrivals.pop_front();
    ibv_sge buffer = fragment(true, fragmentsTaken_++);
    arriving_.append(reinterpret_cast<const char*>(buffer.addr), arrival.bytes);
    lane.pair.postReceive(&buffer);
    if (arriving_.size() > kLargestNote) fail(ncclRemoteError, "it sent a note that is too long");
    if (!arrival.endsNote) continue;
    handler.onNote(peer, arriving_);
    arriving_.clear();
  }
}

}  // namespace epccl::net::verbs
