#include "protocol/inbox.h"

#include <algorithm>

namespace epccl {
namespace {

constexpr uint64_t kLineBytes = 128;
// A share is made of these. Rows alone would need a line of words for six of packets.
constexpr uint64_t kUnitPacketBytes = 5 * kLineBytes;
constexpr uint64_t kUnitWordBytes = kLineBytes;
constexpr uint64_t kUnitBytes = kUnitPacketBytes + kUnitWordBytes;
constexpr uint64_t kMostBytes = uint64_t{1} << 30;  // so that offsets have 32 bits

struct CellBytes {
  uint64_t packets;
  uint64_t words;
};

CellBytes cellBytes(uint64_t rowBytes, uint64_t extraPackets, uint64_t extraWords) {
  const uint64_t words = ceilDiv<uint64_t>(rowBytes, kStripBytes) * kStripWords + extraWords;
  return {roundUp(rowBytes + extraPackets * kPacketBytes, kLineBytes),
          roundUp(words * kWordBytes, kLineBytes)};
}

}  // namespace

InboxMap InboxMap::make(uint64_t offset, uint64_t bytes, int ranks) {
  const uint32_t shares = kBanks * ranks;
  const uint64_t units = std::min(bytes, kMostBytes) / shares / kUnitBytes;
  const auto packets = static_cast<uint32_t>(units * kUnitPacketBytes);
  const auto words = static_cast<uint32_t>(units * kUnitWordBytes);
  return {offset, packets, words, shares * packets, shares * (packets + words)};
}

uint64_t InboxMap::bytesFor(int ranks, int64_t rows, int64_t rowBytes) {
  const CellBytes cell = cellBytes(rowBytes, kStripLanes, kStripLanes);
  const uint64_t units =
      std::max(ceilDiv(rows * cell.packets, kUnitPacketBytes), ceilDiv(rows * cell.words, kUnitWordBytes));
  return uint64_t{kBanks} * ranks * units * kUnitBytes;
}

InboxCells InboxCells::make(const InboxMap& inbox, int64_t rowBytes, uint32_t extraPackets,
                            int64_t extraWords) {
  if (rowBytes == 0) return {};
  const CellBytes cell = cellBytes(rowBytes, extraPackets, extraWords);
  const uint64_t count = std::min(inbox.sharePacketBytes / cell.packets, inbox.shareWordBytes / cell.words);
  if (count == 0) return {};
  const auto bytes = static_cast<uint32_t>(rowBytes);
  return {static_cast<uint32_t>(count), bytes, ceilDiv(bytes, kStripBytes),
          static_cast<uint32_t>(cell.packets), static_cast<uint32_t>(cell.words)};
}

}  // namespace epccl
