#include "plugin/verbs/receiver.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace epccl::plugin::verbs {
namespace {

// Callers may name more room than they registered, as long as no message needs it.
size_t registeredRoom(const Buffer& buffer) {
  if (buffer.bytes == 0) return 0;
  const auto address = reinterpret_cast<uintptr_t>(buffer.data);
  if (buffer.region == nullptr || address < buffer.region->begin || address >= buffer.region->end) {
    fail(ncclInvalidArgument, "a buffer of {} bytes at {} is not in registered memory", buffer.bytes,
         buffer.data);
  }
  return std::min(buffer.bytes, buffer.region->end - address);
}

}  // namespace

WriteReceiver::WriteReceiver(std::shared_ptr<Device> device, const Port& port, const SocketAddress& peer,
                             const Options& options, const Details& sender)
    : Receiver(std::move(device), peer), queues_(port, peer, options, sender) {
  if (options.flushes) sink_.emplace(*port.adapter);
}

Request* WriteReceiver::post(std::span<const Buffer> group) {
  const size_t row = posted_ % kMostReceives;
  Group& next = groups_[row];
  if (next.request.busy) return nullptr;
  // The row's last clear-to-send entries have been answered, so the device is done with reading it.
  for (size_t member = 0; member < group.size(); ++member) {
    const Buffer& buffer = group[member];
    const size_t room = registeredRoom(buffer);
    queues_.table().rows[row][member] = {.address = reinterpret_cast<uintptr_t>(buffer.data),
                                         .bytes = room,
                                         .key = room != 0 ? buffer.region->remoteKey : 0,
                                         .tag = buffer.tag,
                                         .groupSize = static_cast<uint32_t>(group.size()),
                                         .stamp = stampOf(posted_)};
  }
  next = {.unfilled = group.size()};
  next.request.start(*this, group.size());
  ++posted_;
  issue();
  return &next.request;
}

Request* WriteReceiver::flush(const Buffer& buffer) {
  throwIfFailed();
  if (registeredRoom(buffer) == 0) return nullptr;
  if (queues_.loop() == nullptr) {
    if (!buffer.region->onGpu) return nullptr;
    fail(ncclInvalidUsage, "flush() needs a connection that was accepted with Options::flushes");
  }
  Flush& next = flushes_[flushesPosted_ % flushes_.size()];
  if (next.request.busy) fail(ncclInvalidUsage, "more than {} flushes are in flight", flushes_.size());
  next.request.start(*this, 0);
  next.source = {reinterpret_cast<uintptr_t>(buffer.data), 1, buffer.region->remoteKey};
  next.unfinished = 1;
  ++flushesPosted_;
  issue();
  return &next.request;
}

void WriteReceiver::issue() {
  for (; cleared_ != posted_ && queues_.pair(0).hasRoom(); ++cleared_) {
    const size_t row = cleared_ % kMostReceives;
    const size_t offset = row * sizeof(queues_.table().rows[0]);
    const ibv_sge cts{queues_.local().memoryAddress + offset,
                      static_cast<uint32_t>(groups_[row].request.count * sizeof(ClearToSend)),
                      queues_.tableKey()};
    queues_.pair(0).post({.opcode = IBV_WR_RDMA_WRITE,
                          .local = cts,
                          .remoteAddress = queues_.remote().memoryAddress + offset,
                          .remoteKey = queues_.remote().memoryKey,
                          .mayInline = true});
  }
  for (; flushesIssued_ != flushesPosted_ && queues_.loop()->hasRoom(); ++flushesIssued_) {
    Flush& next = flushes_[flushesIssued_ % flushes_.size()];
    sink_->postRead(*queues_.loop(), next.source.addr, next.source.lkey, &next.unfinished);
  }
}

void WriteReceiver::onPiece(const ibv_wc& completion) {
  const auto imm = std::bit_cast<ImmData>(completion.imm_data);
  Group& group = groups_[imm.row];
  const uint32_t pieces = std::max<uint32_t>(imm.pieces, 1);
  uint32_t& seen = group.piecesSeen[imm.member];
  if (seen == 0) group.pieces[imm.member] = pieces;
  if (imm.member >= group.request.count || pieces != group.pieces[imm.member] || seen == pieces) {
    queues_.failWith("the peer wrote a message that no receive was waiting for");
  }
  size_t& size = group.request.sizes[imm.member];
  if (imm.pieces != 0) size += size_t{imm.pagesAhead} * kPageBytes + completion.byte_len;
  const size_t room = queues_.table().rows[imm.row][imm.member].bytes;
  if (size > room) failOversized(*this, size, room);
  if (++seen == pieces && --group.unfilled == 0) group.request.complete = true;
}

void WriteReceiver::progress() {
  for (const ibv_wc& completion : queues_.poll()) onPiece(completion);
  for (; flushesFinished_ != flushesIssued_; ++flushesFinished_) {
    Flush& oldest = flushes_[flushesFinished_ % flushes_.size()];
    if (oldest.unfinished != 0) break;
    oldest.request.complete = true;
  }
  issue();
}

}  // namespace epccl::plugin::verbs
