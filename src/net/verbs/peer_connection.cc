#include "net/verbs/peer_connection.h"

#include <algorithm>

#include "base/error.h"
#include "net/verbs/connection_info.h"

namespace epccl::net::verbs {

PeerConnection::PeerConnection(const Shared& shared, int peer, Watched& watched)
    : shared_(shared),
      local_(shared.info),
      pages_(size_t{2} * local_.qpCount * shared.depth * kFragmentBytes / sizeof(Page) + 1),
      pagesRegion_(
          shared.port.adapter->pin({pages_.data(), pages_.size() * sizeof(Page)}, IBV_ACCESS_LOCAL_WRITE)) {
  qps_.reserve(local_.qpCount);
  for (uint32_t qp = 0; qp < local_.qpCount; ++qp) {
    const QueuePair::Shape shape{static_cast<uint32_t>(peer * kMostQueuePairs + qp), shared.depth,
                                 shared.depth, IBV_ACCESS_REMOTE_WRITE};
    qps_.push_back({QueuePair(shared.port, shared.completions, &watched, shape)});
    local_.qpNumbers[qp] = qps_.back().pair.number();
  }
}

// A pair holds `depth` at most, so a fragment's place is free when its turn comes again.
ibv_sge PeerConnection::fragment(bool receives, uint64_t number) const {
  const uint64_t places = qps_.size() * shared_.depth;
  const uint64_t place = (receives ? places : 0) + number % places;
  return {reinterpret_cast<uintptr_t>(pages_.data()) + place * kFragmentBytes, kFragmentBytes,
          pagesRegion_->lkey};
}

void PeerConnection::connect(const ConnectionInfo& remote, const SocketAddress& address) {
  checkReachable(shared_.port, local_, remote, address);
  remote_ = remote;
  while (qps_.size() > remote.qpCount) qps_.pop_back();
  for (uint64_t number = 0; number < qps_.size() * shared_.depth; ++number) {
    ibv_sge buffer = fragment(true, number);
    qps_[number % qps_.size()].pair.postReceive(&buffer);
  }
  for (size_t qp = 0; qp < qps_.size(); ++qp) {
    qps_[qp].pair.connect(local_, remote_, remote_.qpNumbers[qp], shared_.retries);
  }
}

void PeerConnection::probe(size_t offset) {
  for (Qp& qp : qps_) postWrite(qp.pair, 0, offset, mtuBytes(IBV_MTU_4096), true);
}

void PeerConnection::put(size_t from, size_t to, size_t bytes) { backlog_.push_back({from, to, bytes}); }
void PeerConnection::sendControl(std::string_view message) {
  backlog_.push_back({.message = std::string(message)});
}

void PeerConnection::postWrite(QueuePair& pair, size_t from, size_t to, uint32_t bytes, bool signal) {
  ibv_sge source{local_.memoryAddress + from, bytes, shared_.localKey};
  ibv_send_wr work{.sg_list = &source, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
  work.wr.rdma = {remote_.memoryAddress + to, remote_.memoryKey};
  pair.post(work, !shared_.onGpu, signal, &unfinished_);
  ++unfinished_;
}

// True if that was the last of the work.
bool PeerConnection::issueOne(Work& work, QueuePair& pair) {
  if (work.bytes != 0) {
    const uint32_t bytes = std::min<uint64_t>({work.bytes, local_.largestPiece, remote_.largestPiece});
    // The completion of the send that follows covers it, if one does.
    postWrite(pair, work.from, work.to, bytes, backlog_.size() == 1);
    work = {work.from + bytes, work.to + bytes, work.bytes - bytes};
    return work.bytes == 0;
  }
  ibv_sge source = fragment(false, fragmentsSent_++);
  source.length = work.message.copy(reinterpret_cast<char*>(source.addr), kFragmentBytes, work.from);
  work.from += source.length;
  const bool ends = work.from == work.message.size();
  ibv_send_wr send{.sg_list = &source,
                   .num_sge = source.length != 0 ? 1 : 0,
                   .opcode = ends ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM};
  pair.post(send, true, true, &unfinished_);
  ++unfinished_;
  return ends;
}

bool PeerConnection::issue() {
  bool moved = false;
  for (; !backlog_.empty(); moved = true) {
    QueuePair& pair = qps_[fragmentsSent_ % qps_.size()].pair;
    if (!pair.hasRoom()) break;
    if (issueOne(backlog_.front(), pair)) backlog_.pop_front();
  }
  return moved;
}

void PeerConnection::complete(const ibv_wc& completion) {
  Qp& qp = qps_[indexOf(completion) % kMostQueuePairs];
  if ((completion.opcode & IBV_WC_RECV) == 0) return qp.pair.retire(completion.wr_id);
  if (completion.opcode != IBV_WC_RECV)
    fail(ncclRemoteError, "it wrote with immediate data, as no RMA endpoint does");
  qp.arrivals.push_back({completion.byte_len, (completion.wc_flags & IBV_WC_WITH_IMM) == 0});
}

void PeerConnection::deliver(int peer, RmaEndpoint::Handler& handler) {
  for (;;) {
    Qp& qp = qps_[fragmentsTaken_ % qps_.size()];
    if (qp.arrivals.empty()) return;
    const Arrival arrival = qp.arrivals.front();
    qp.arrivals.pop_front();
    ibv_sge buffer = fragment(true, fragmentsTaken_++);
    arriving_.append(reinterpret_cast<const char*>(buffer.addr), arrival.bytes);
    qp.pair.postReceive(&buffer);
    if (arriving_.size() > kLargestControlMessage)
      fail(ncclRemoteError, "it sent a control message that is too long");
    if (!arrival.endsMessage) continue;
    handler.onControl(peer, arriving_);
    arriving_.clear();
  }
}

}  // namespace epccl::net::verbs
