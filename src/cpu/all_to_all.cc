// All-to-all: plain bytes through a ring for each reader.
#include <limits>

#include "cpu/algorithms.h"
#include "cpu/channel/cursors.h"
#include "cpu/channel/direct.h"
#include "cpu/simd/row_kernels.h"
#include "cpu/step/header_exchange.h"

namespace epccl::cpu {
namespace {

// [R + 1] where each rank's part starts, in bytes; all zero if the counts are bad.
std::vector<int64_t> sendOffsets(Step& step, const AllToAllCall& call) {
  std::vector<int64_t> offsets(step.ranks() + 1);
  int64_t total = 0;
  for (int peer = 0; peer < step.ranks() && total >= 0; ++peer) {
    const int64_t count = call.sendCounts[peer];
    total = count < 0 ? count : total + min(count, std::numeric_limits<int64_t>::max() - total);
  }
  if (total < 0 || total > call.sendCapacity) {
    step.faults().report({FaultKind::kBadSendCounts, total, call.sendCapacity});
    return offsets;
  }
  for (int peer = 0; peer < step.ranks(); ++peer) {
    offsets[peer + 1] = offsets[peer] + call.sendCounts[peer] * call.elementBytes;
  }
  return offsets;
}

// The same for the receiving side, as if everything fitted.
std::vector<int64_t> recvOffsets(Step& step, const AllToAllCall& call) {
  std::vector<int64_t> offsets(step.ranks() + 1);
  for (int peer = 0; peer < step.ranks(); ++peer) {
    const auto bytes = static_cast<int64_t>(headerOf(step, peer).wide);
    offsets[peer + 1] = offsets[peer] + bytes;
    if (call.recvCounts != nullptr) call.recvCounts[peer] = bytes / call.elementBytes;
  }
  if (const int64_t demand = offsets.back() / call.elementBytes; demand > call.recvCapacity) {
    step.faults().report({FaultKind::kOverflow, demand, call.recvCapacity});
  }
  return offsets;
}

// A buffer's parts, one for each rank, cut into tiles.
class Parts {
 public:
  Parts(std::vector<int64_t> offsets, const Tiling& tiling)
      : offsets_(std::move(offsets)), tileBytes_(tiling.tileBytes) {}

  int64_t total() const { return offsets_.back(); }
  int64_t bytes(int peer) const { return offsets_[peer + 1] - offsets_[peer]; }
  uint32_t items(int peer) const { return static_cast<uint32_t>(ceilDiv<int64_t>(bytes(peer), tileBytes_)); }
  int64_t offset(int peer, uint32_t item) const { return offsets_[peer] + int64_t{item} * tileBytes_; }
  int64_t bytes(int peer, uint32_t item) const { return Tiling::share(bytes(peer), tileBytes_, item); }

 private:
  std::vector<int64_t> offsets_;
  uint32_t tileBytes_;
};

}  // namespace

void runAllToAll(Step& step, const AllToAllCall& call) {
  const Tiling& tiling = call.common.tiling;
  const Parts sent(sendOffsets(step, call), tiling);
  sendHeaders(step, [&](int peer) -> OutgoingHeader {
    const uint32_t items = sent.items(peer);
    return {.tail = {.wide = static_cast<uint64_t>(sent.bytes(peer))},
            .linkItems = items,
            .lastRecordBytes =
                items == 0 ? 0 : static_cast<uint32_t>(tiling.dataOffset + sent.bytes(peer, items - 1))};
  });
  RingWriter writer(step, [&](int reader, uint32_t item, std::byte* record) {
    copyBytes(record + tiling.dataOffset, call.send + sent.offset(reader, item), sent.bytes(reader, item),
              Store::kCached);
    return true;
  });
  for (int peer = 0; peer < step.ranks(); ++peer) {
    if (peer != step.rank()) writer.open(peer, ringBetween(step, step.rank(), peer), sent.items(peer));
  }
  awaitHeaders(step);

  const Parts received(recvOffsets(step, call), tiling);
  const int64_t keptBytes = min(received.total() / call.elementBytes, call.recvCapacity) * call.elementBytes;
  const OutputStores stores(1, keptBytes);
  const auto pull = [&](const RingCursor& source) {
    const int peer = source.peer;
    const uint32_t item = source.next;
    const bool own = peer == step.rank();
    if (!own && !source.ring.hasArrived(item)) return peer;
    if (const int64_t offset = received.offset(peer, item); offset < keptBytes) {
      const std::byte* data =
          own ? call.send + sent.offset(peer, item) : source.ring.record(item) + tiling.dataOffset;
      copyBytes(call.recv + offset, data, min(received.bytes(peer, item), keptBytes - offset), stores.kind());
    }
    if (!own) source.ring.release(item);
    return Round::kNobody;
  };

  std::vector<RingCursor> sources;
  for (int peer = 0; peer < step.ranks(); ++peer) {
    if (received.items(peer) > 0)
      sources.push_back({{peer, 0, received.items(peer)}, ringBetween(step, peer, step.rank())});
  }
  step.pump([&](Round& round) {
    writer.advance(round);
    advanceEach(step, sources, round, pull);
  });
}

}  // namespace epccl::cpu
