#include "protocol/tiling.h"

#include <algorithm>

#include "protocol/workspace.h"

namespace epccl {
namespace {

constexpr int kMaxSharers = 4;
constexpr int64_t kMaxTileScaleBytes = 2048;
constexpr uint32_t kMaxCombinePrefix = EPCCL_MAX_TOPK * sizeof(float);

// Even tiles, so that no item is a sliver.
Tiling cut(int64_t rowBytes, int64_t minTiles, int64_t maxTileBytes, int64_t granule) {
  Tiling tiling{};
  tiling.tiles = std::max({int64_t{1}, minTiles, ceilDiv(rowBytes, maxTileBytes)});
  tiling.tileBytes = roundUp(ceilDiv<int64_t>(rowBytes, tiling.tiles), granule);
  tiling.outTileBytes = tiling.tileBytes;
  return tiling;
}

void narrow(Tiling& tiling, const QuantFormat& format) {
  tiling.outTileBytes = format.outputOffset(tiling.tileBytes);
  tiling.tileScales = format.scaleCount(tiling.tileBytes / kQuantizeInputBytes);
}

void finish(Tiling& tiling, const WorkspaceMap& map, uint32_t rings, uint32_t sharers, bool split,
            NetPath path) {
  tiling.recordBytes = std::max(kTileGranule, roundUp(tiling.dataOffset + tiling.outTileBytes, kTileGranule));
  const uint64_t cells = (split ? map.bankBytes : map.ringBytes / sharers) / rings / tiling.recordBytes;
  tiling.depth = std::clamp<uint64_t>(cells, 1, map.mailboxDepth);
  tiling.path = path;
  if (!map.spansNodes()) return;
  const uint64_t shareBytes = map.linkBankBytes / map.linkShares[static_cast<int>(path)];
  tiling.linkDepth = std::min<uint64_t>(shareBytes / tiling.recordBytes, map.mailboxDepth);
}

// With hundreds of ranks, a reader's share of a bank is smaller than a full tile.
int64_t maxPairTileBytes(const WorkspaceMap& map) {
  const uint64_t room = map.bankBytes / map.ranks - kMaxCombinePrefix;
  return std::min<int64_t>(kMaxTileBytes, static_cast<int64_t>(room / kTileGranule * kTileGranule));
}

}  // namespace

Tiling tileDispatch(const WorkspaceMap& map, const DispatchRow& row, bool split, NetPath path) {
  const QuantFormat& format = row.format;
  Tiling tiling = format.quantizes()
                      ? cut(row.bytes, 1, kMaxTileBytes, int64_t{format.tileElements} * kQuantizeInputBytes)
                      : cut(row.bytes, ceilDiv(row.scaleCount * row.scaleBytes, kMaxTileScaleBytes),
                            kMaxTileBytes, kTileGranule);
  if (format.quantizes()) {
    narrow(tiling, format);
  } else if (row.scaleCount != 0) {
    tiling.tileScales =
        roundUp<int64_t>(ceilDiv<int64_t>(row.scaleCount, tiling.tiles), kScaleWordBytes / row.scaleBytes);
  }
  tiling.scalesOffset = row.topk * (sizeof(RecordSlot) + (map.spansNodes() ? sizeof(int32_t) : 0));
  tiling.dataOffset =
      roundUp<uint32_t>(tiling.scalesOffset + tiling.tileScales * row.scaleBytes, kTileGranule);
  // A cell serves several readers, so less of the ring keeps as many rows in flight, and stays in cache.
  const uint32_t sharers = std::clamp(std::min(row.topk, map.ranks) / 2, 1, kMaxSharers);
  finish(tiling, map, 1, sharers, split, path);
  return tiling;
}

Tiling tileCombine(const WorkspaceMap& map, int64_t rowBytes, int weightGrads, bool split, NetPath path,
                   const QuantFormat& format) {
  // Rounding up to whole groups may take a tile past its room, but its record is still the smaller.
  Tiling tiling = cut(rowBytes, 1, maxPairTileBytes(map), std::max(kTileGranule, format.groupInputBytes()));
  if (format.quantizes()) narrow(tiling, format);
  tiling.scalesOffset = roundUp<uint32_t>(weightGrads * sizeof(float), kTileGranule);
  tiling.dataOffset = tiling.scalesOffset + roundUp(tiling.tileScales * format.scaleBytes, kTileGranule);
  finish(tiling, map, map.ranks, 1, split, path);
  return tiling;
}

Tiling tileAllToAll(const WorkspaceMap& map) {
  return tileCombine(map, maxPairTileBytes(map), 0, false, NetPath::kDirect);
}

uint64_t stagedRowBound(int64_t rowBytes) {
  const Tiling tiling = cut(rowBytes, 1, kMaxTileBytes, kTileGranule);
  return uint64_t{tiling.tiles} * (tiling.tileBytes + kMaxCombinePrefix);
}

}  // namespace epccl
