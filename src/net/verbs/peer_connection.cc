#include "net/verbs/peer_connection.h"

#include <algorithm>

#include "base/error.h"
#include "net/verbs/connection_info.h"

namespace epccl::net::verbs {

namespace {

constexpr unsigned kAccess = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

}  // namespace

PeerConnection::PeerConnection(Shared& shared, int peer, Watched& watched)
    : shared_(shared),
      pages_(size_t{2} * shared.depths.fragments * kFragmentBytes / sizeof(Page) + 2),
      pagesRegion_(
          shared.port.adapter->pin({pages_.data(), pages_.size() * sizeof(Page)}, IBV_ACCESS_LOCAL_WRITE)),
      control_(
          shared.port, shared.completions, &watched,
          {peer * kIndicesAPeer + kControlIndex, shared.depths.fragments, shared.depths.fragments, kAccess}),
      local_(shared.info) {
  data_.reserve(local_.qpCount);
  for (uint32_t index = 0; index < local_.qpCount; ++index) {
    const QueuePair::Shape shape{peer * kIndicesAPeer + index, shared.depths.writes, shared.depths.arrivals,
                                 kAccess};
    data_.push_back({QueuePair(shared.port, shared.completions, &watched, shape)});
    local_.qpNumbers[index] = data_.back().pair.number();
  }
  local_.controlQpNumber = control_.number();
  local_.ece = control_.ece();
}

PeerConnection::~PeerConnection() {
  shared_.inFlight -= inFlight_;
  for (const Message& message : messages_) --*message.unfinished;
  control_.abandon();
  for (DataPair& data : data_) data.pair.abandon();
}

// The pair holds so many at most, so a fragment's place is free when its turn comes again.
ibv_sge PeerConnection::fragment(bool receives, uint64_t number) const {
  const uint64_t places = shared_.depths.fragments;
  const uint64_t place = (receives ? places : 0) + number % places;
  return {reinterpret_cast<uintptr_t>(pages_.data()) + place * kFragmentBytes, kFragmentBytes,
          pagesRegion_->lkey};
}

void PeerConnection::connect(const ConnectionInfo& remote, const SocketAddress& address,
                             const QueuePair::WhileRetrying& whileRetrying) {
  checkReachable(shared_.port, local_, remote, address);
  remoteAddress_ = remote.memoryAddress;
  remoteKey_ = remote.memoryKey;
  while (data_.size() > remote.qpCount) data_.pop_back();
  for (uint64_t number = 0; number < shared_.depths.fragments; ++number)
    control_.postReceive(fragment(true, number));
  control_.connect(local_, remote, remote.controlQpNumber, shared_.retries, whileRetrying);
  for (size_t index = 0; index < data_.size(); ++index) {
    data_[index].pair.postReceives(shared_.depths.arrivals);
    data_[index].pair.connect(local_, remote, remote.qpNumbers[index], shared_.retries, whileRetrying);
  }
  local_.ece = control_.ece();
}

void PeerConnection::add(QueuePair& pair, const QueuePair::Request& request) {
  pair.add(request);
  const QueuePair::Load load{1, request.local.length};
  inFlight_ += load;
  shared_.inFlight += load;
}

QueuePair::Request PeerConnection::writeOf(const Put& put, ibv_wr_opcode opcode) const {
  return {.opcode = opcode,
          .local = {shared_.info.memoryAddress + put.from, put.bytes, shared_.localKey},
          .remoteAddress = remoteAddress_ + put.to,
          .remoteKey = remoteKey_,
          .immediate = put.tag,
          .mayInline = !shared_.onGpu};
}

// It reads, since nobody would flush a write, which could then land on top of rows.
void PeerConnection::probe() {
  const QueuePair::Request read{
      .opcode = IBV_WR_RDMA_READ,
      .local = {reinterpret_cast<uintptr_t>(&pages_.back()), sizeof(Page), pagesRegion_->lkey},
      .remoteAddress = remoteAddress_,
      .remoteKey = remoteKey_};
  add(control_, read);
  for (DataPair& data : data_) add(data.pair, read);
}

bool PeerConnection::put(const Put& put) {
  QueuePair& pair = data_[nextPair_].pair;
  const bool splits = shared_.routesAdaptively && put.bytes > kLargestFixedRouteBytes;
  if (!pair.hasRoom(splits ? 2 : 1)) return false;
  if (splits) add(pair, writeOf(put, IBV_WR_RDMA_WRITE));
  QueuePair::Request last =
      writeOf({put.from, put.to, splits ? 0 : put.bytes, put.tag}, IBV_WR_RDMA_WRITE_WITH_IMM);
  last.unfinished = shared_.marks.addRequest();
  add(pair, last);
  if (++nextPair_ == data_.size()) nextPair_ = 0;
  return true;
}

// Immediate data marks a fragment that is not its message's last.
void PeerConnection::addFragments() {
  while (hasBacklog() && control_.hasRoom()) {
    const auto& [message, unfinished] = messages_.front();
    ibv_sge source = fragment(false, fragmentsSent_++);
    source.length = message.copy(reinterpret_cast<char*>(source.addr), kFragmentBytes, sentOfFirst_);
    sentOfFirst_ += source.length;
    const bool ends = sentOfFirst_ == message.size();
    add(control_, {.opcode = ends ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM,
                   .local = source,
                   .mayInline = true,
                   .unfinished = ends ? unfinished : nullptr});
    if (!ends) continue;
    messages_.pop_front();
    sentOfFirst_ = 0;
  }
}

bool PeerConnection::issue() {
  addFragments();
  bool moved = control_.postChain(true);
  for (DataPair& data : data_) moved |= data.pair.postChain(true);
  return moved;
}

void PeerConnection::complete(const ibv_wc& completion, Rma::Handler& handler) {
  const uint32_t index = QueuePair::indexOf(completion) % kIndicesAPeer;
  const bool isControl = index == kControlIndex;
  if ((completion.opcode & IBV_WC_RECV) == 0) {
    const QueuePair::Load done = (isControl ? control_ : data_[index].pair).retire(completion.wr_id);
    inFlight_ -= done;
    shared_.inFlight -= done;
    return;
  }
  if (completion.opcode != (isControl ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM))
    fail(ncclRemoteError, "it used a queue pair for the wrong kind of request");
  if (isControl) return takeFragment(completion, handler);

  constexpr uint32_t kBatchesInAQueue = 8;  // Each costs a doorbell.
  DataPair& data = data_[index];
  if (++data.usedReceives >= shared_.depths.arrivals / kBatchesInAQueue)
    data.pair.postReceives(std::exchange(data.usedReceives, 0));
  handler.onPut(peerOf(completion), completion.imm_data);
}

void PeerConnection::takeFragment(const ibv_wc& completion, Rma::Handler& handler) {
  const ibv_sge buffer = fragment(true, fragmentsTaken_++);
  arriving_.append(reinterpret_cast<const char*>(buffer.addr), completion.byte_len);
  control_.postReceive(buffer);
  if (arriving_.size() > kLargestControlMessage)
    fail(ncclRemoteError, "it sent a control message that is too long");
  if ((completion.wc_flags & IBV_WC_WITH_IMM) != 0) return;
  handler.onControl(peerOf(completion), arriving_);
  arriving_.clear();
}

}  // namespace epccl::net::verbs
