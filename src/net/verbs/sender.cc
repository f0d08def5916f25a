#include "net/verbs/sender.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace epccl::net::verbs {
namespace {

// Pieces start at multiples of this, so that none parts a flag of NCCL's from the data that it guards.
constexpr uint32_t kPieceAlignment = 4096;
// Below this, spreading a message over queue pairs costs more than it gains.
constexpr uint32_t kSmallestPiece = 32 * 1024;

uint32_t stampIn(Offer& offer) { return std::atomic_ref(offer.stamp).load(std::memory_order_acquire); }

uint64_t divideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

}  // namespace

WriteSender::WriteSender(std::shared_ptr<Device> device, const Port& port, const SocketAddress& peer,
                         const Options& options)
    : Sender(std::move(device), peer), link_(port, peer, options) {}

void WriteSender::join(const Details& receiver) {
  link_.connect(receiver);
  const Endpoint& remote = link_.remote();
  largestPiece_ =
      std::min(link_.local().largestPiece, remote.largestPiece) / kPieceAlignment * kPieceAlignment;

  // A full-size packet on every path finds a bad route or a switch's small MTU now, not in mid-run. Both
  // tables still hold only zeros.
  static_assert(sizeof(OfferTable) >= 4096);
  for (size_t index = 0; index < link_.pairCount(); ++index) {
    ibv_sge zeros{link_.local().tableAddress, 4096, link_.tableKey()};
    ibv_send_wr probe{.sg_list = &zeros, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
    probe.wr.rdma = {remote.tableAddress, remote.tableKey};
    link_.pair(index).post(probe, false, true, &probes_);
    ++probes_;
  }
}

bool WriteSender::proven() {
  link_.poll();
  return probes_ == 0;
}

Offer* WriteSender::findOffer(int tag) {
  auto& row = link_.table().rows[receive_ % kMostReceives];
  if (groupSize_ == 0) {
    if (stampIn(row[0]) != stampOf(receive_)) return nullptr;
    const uint32_t size = row[0].groupSize;
    if (size == 0 || size > kLargestGroup) link_.failWith("the peer offered a malformed group of buffers");
    for (uint32_t member = 1; member < size; ++member) {
      if (stampIn(row[member]) != stampOf(receive_)) return nullptr;
    }
    groupSize_ = size;
  }
  for (uint32_t member = 0; member < groupSize_; ++member) {
    if ((taken_ & (1U << member)) == 0 && row[member].tag == tag) return &row[member];
  }
  return nullptr;
}

void WriteSender::takeOffer(Offer& offer, Message& message) {
  const auto row = static_cast<uint32_t>(receive_ % kMostReceives);
  const auto member = static_cast<uint32_t>(&offer - link_.table().rows[row].data());
  message.target = offer.address;
  message.targetKey = offer.key;
  message.label.row = row;
  message.label.member = member;
  // The receiver cannot write here again before this message has reached it.
  std::atomic_ref(offer.stamp).store(0, std::memory_order_release);
  taken_ |= 1U << member;
  if (taken_ + 1 == 1U << groupSize_) {
    ++receive_;
    groupSize_ = taken_ = 0;
  }
}

Request* WriteSender::post(const Buffer& buffer) {
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  const Region* region = buffer.bytes == 0 ? nullptr : buffer.region;
  if (buffer.bytes != 0 &&
      (region == nullptr || address < region->begin || address + buffer.bytes > region->end)) {
    fail(ncclInvalidArgument, "a message of {} bytes at {} is not in registered memory", buffer.bytes,
         buffer.data);
  }
  Message& next = message(accepted_);
  Offer* offer = next.request.busy ? nullptr : findOffer(buffer.tag);
  if (offer == nullptr) return nullptr;
  if (buffer.bytes > offer->bytes) failOversized(*this, buffer.bytes, offer->bytes);

  takeOffer(*offer, next);
  const uint64_t share =
      divideUp(divideUp(buffer.bytes, link_.pairCount()), kPieceAlignment) * kPieceAlignment;
  next.pieceBytes =
      static_cast<uint32_t>(std::min<uint64_t>(std::max<uint64_t>(share, kSmallestPiece), largestPiece_));
  next.label.pieces = static_cast<uint32_t>(divideUp(buffer.bytes, next.pieceBytes));
  next.unposted = next.unfinished = std::max<uint32_t>(next.label.pieces, 1);
  next.source = {address, static_cast<uint32_t>(buffer.bytes), region != nullptr ? region->localKey : 0};
  next.onHost = region != nullptr && !region->onGpu;
  next.request.start(*this, 1);
  next.request.sizes[0] = buffer.bytes;
  ++accepted_;
  return &next.request;
}

bool WriteSender::postPiece(Message& message) {
  QueuePair& pair = link_.pair(nextPair_);
  if (!pair.hasRoom()) return false;
  ibv_sge piece = message.source;
  piece.length = std::min(piece.length, message.pieceBytes);
  ibv_send_wr work{
      .sg_list = &piece, .num_sge = piece.length != 0 ? 1 : 0, .opcode = IBV_WR_RDMA_WRITE_WITH_IMM};
  work.imm_data = std::bit_cast<uint32_t>(message.label);
  work.wr.rdma = {message.target, message.targetKey};
  // Pieces go round the pairs, so the last on each is among the message's last pairCount(). Inline data is
  // read by the CPU.
  pair.post(work, message.onHost, message.unposted <= link_.pairCount(), &message.unfinished);

  message.source.addr += piece.length;
  message.source.length -= piece.length;
  message.target += piece.length;
  --message.unposted;
  nextPair_ = (nextPair_ + 1) % link_.pairCount();
  return true;
}

void WriteSender::progress() {
  while (issued_ != accepted_ && postPiece(message(issued_))) {
    if (message(issued_).unposted == 0) ++issued_;
  }
  try {
    link_.poll();
  } catch (const Error&) {
    // A receiver may leave as soon as it has its last message, and if the acknowledgement is lost, nobody is
    // there to repeat it. As on TCP, what was sent then counts as done, and only a later send fails.
    if (link_.closedByPeer()) {
      while (finished_ != issued_) message(finished_++).request.complete = true;
    }
    throw;
  }
  while (finished_ != issued_ && message(finished_).unfinished == 0)
    message(finished_++).request.complete = true;
}

}  // namespace epccl::net::verbs
