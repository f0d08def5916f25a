#include "plugin/verbs/sender.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace epccl::plugin::verbs {
namespace {

// Pieces start at multiples of this, so that none parts a flag of NCCL's from the data that it guards.
constexpr uint32_t kPieceAlignment = 4096;
// Below this, spreading a message over queue pairs costs more than it gains.
constexpr uint32_t kSmallestPiece = 32 * 1024;

uint32_t stampIn(ClearToSend& cts) { return std::atomic_ref(cts.stamp).load(std::memory_order_acquire); }

uint64_t divideUp(uint64_t a, uint64_t b) { return (a + b - 1) / b; }

}  // namespace

WriteSender::WriteSender(std::shared_ptr<Device> device, const Port& port, const SocketAddress& peer,
                         const Options& options)
    : Sender(std::move(device), peer),
      queues_(port, peer, options),
      routesAdaptively_(routesAdaptively(queues_.local())) {}

void WriteSender::join(const Details& receiver) {
  queues_.connect(receiver);
  const ConnectionInfo& remote = queues_.remote();
  largestPiece_ = std::min({queues_.local().largestPiece, remote.largestPiece, kLargestPiece}) /
                  kPieceAlignment * kPieceAlignment;

  // A full-size packet on every path finds a bad route or a switch's small MTU now, not in mid-run. Both
  // tables still hold only zeros.
  static_assert(sizeof(ClearToSendTable) >= 4096);
  for (size_t index = 0; index < queues_.qpCount(); ++index) {
    queues_.pair(index).post({.opcode = IBV_WR_RDMA_WRITE,
                              .local = {queues_.local().memoryAddress, 4096, queues_.tableKey()},
                              .remoteAddress = remote.memoryAddress,
                              .remoteKey = remote.memoryKey,
                              .signal = true,
                              .unfinished = &probes_});
    ++probes_;
  }
}

bool WriteSender::pathsWork() {
  queues_.poll();
  return probes_ == 0;
}

ClearToSend* WriteSender::findClearToSend(int tag) {
  auto& row = queues_.table().rows[receive_ % kMostReceives];
  if (groupSize_ == 0) {
    if (stampIn(row[0]) != stampOf(receive_)) return nullptr;
    const uint32_t size = row[0].groupSize;
    if (size == 0 || size > kLargestGroup) queues_.failWith("the peer sent a malformed clear-to-send");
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

void WriteSender::takeClearToSend(ClearToSend& cts, Message& message) {
  const auto row = static_cast<uint32_t>(receive_ % kMostReceives);
  const auto member = static_cast<uint32_t>(&cts - queues_.table().rows[row].data());
  message.target = cts.address;
  message.targetKey = cts.key;
  message.imm.row = row;
  message.imm.member = member;
  // The receiver cannot write here again before this message has reached it.
  std::atomic_ref(cts.stamp).store(0, std::memory_order_release);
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
  ClearToSend* cts = next.request.busy ? nullptr : findClearToSend(buffer.tag);
  if (cts == nullptr) return nullptr;
  if (buffer.bytes > cts->bytes) failOversized(*this, buffer.bytes, cts->bytes);

  takeClearToSend(*cts, next);
  const uint64_t share =
      divideUp(divideUp(buffer.bytes, queues_.qpCount()), kPieceAlignment) * kPieceAlignment;
  next.pieceBytes =
      static_cast<uint32_t>(std::min<uint64_t>(std::max<uint64_t>(share, kSmallestPiece), largestPiece_));
  next.imm.pieces = static_cast<uint32_t>(divideUp(buffer.bytes, next.pieceBytes));
  next.unposted = next.unfinished = std::max<uint32_t>(next.imm.pieces, 1);
  next.source = {address, static_cast<uint32_t>(buffer.bytes), region != nullptr ? region->localKey : 0};
  next.onHost = region != nullptr && !region->onGpu;
  next.request.start(*this, 1);
  next.request.sizes[0] = buffer.bytes;
  ++accepted_;
  return &next.request;
}

bool WriteSender::postPiece(Message& message) {
  QueuePair& pair = queues_.pair(nextPair_);
  ibv_sge piece = message.source;
  piece.length = std::min(piece.length, message.pieceBytes);
  const bool splits = routesAdaptively_ && piece.length > net::verbs::kLargestFixedRouteBytes;
  if (!pair.hasRoom(splits ? 2 : 1)) return false;
  ImmData imm = message.imm;
  imm.pagesAhead = splits ? piece.length / kPageBytes : 0;
  const uint32_t ahead = imm.pagesAhead * kPageBytes;
  if (splits)
    pair.add({IBV_WR_RDMA_WRITE, {piece.addr, ahead, piece.lkey}, message.target, message.targetKey});
  // Pieces go round the pairs, so the last on each is among the message's last qpCount().
  pair.post({.opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
             .local = {piece.addr + ahead, piece.length - ahead, piece.lkey},
             .remoteAddress = message.target + ahead,
             .remoteKey = message.targetKey,
             .immediate = std::bit_cast<uint32_t>(imm),
             .mayInline = message.onHost,
             .signal = message.unposted <= queues_.qpCount(),
             .unfinished = &message.unfinished});

  message.source.addr += piece.length;
  message.source.length -= piece.length;
  message.target += piece.length;
  --message.unposted;
  nextPair_ = (nextPair_ + 1) % queues_.qpCount();
  return true;
}

void WriteSender::progress() {
  while (issued_ != accepted_ && postPiece(message(issued_))) {
    if (message(issued_).unposted == 0) ++issued_;
  }
  try {
    queues_.poll();
  } catch (const Error&) {
    // A receiver may leave as soon as it has its last message, and if the acknowledgement is lost, nobody is
    // there to repeat it. As on TCP, what was sent then counts as done, and only a later send fails.
    if (queues_.closedByPeer()) {
      while (finished_ != issued_) message(finished_++).request.complete = true;
    }
    throw;
  }
  while (finished_ != issued_ && message(finished_).unfinished == 0)
    message(finished_++).request.complete = true;
}

}  // namespace epccl::plugin::verbs
