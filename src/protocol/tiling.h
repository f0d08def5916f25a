// How rows are cut into tiles, and how a tile lies in a cell of a ring. All ranks derive the same tiling from
// agreed values. A pair's items are numbered from 0 in each call: item = row within the pair * tiles + tile.
#pragma once

#include <cstdint>

#include "protocol/formats.h"
#include "protocol/portable.h"
#include "protocol/topology.h"

namespace epccl {

struct WorkspaceMap;

inline constexpr uint32_t kMaxTileBytes = 16384;
inline constexpr uint32_t kMaxRecordBytes = 20480;  // a tile with the largest prefix and scales
inline constexpr uint32_t kTileGranule = 128;       // tiles and records are whole cache lines

// A dispatch record starts with one of these for each of the token's K slots.
struct alignas(16) RecordSlot {
  int32_t target;       // as in SlotRoute
  int32_t expertIndex;  // as in SlotRoute
  float weight;
  int32_t token;
};

// A record is [prefix][the tile's scales][the tile's data]. The prefix is RecordSlot[K] in dispatch, followed
// across nodes by each slot's SlotRoute::pairIndex; in combine it is K weight gradients, which only tile 0
// fills. A combine has scales only if it quantises, and a sum starts at `scalesOffset` either way.
struct Tiling {
  uint32_t tiles;         // a row, at least 1
  uint32_t tileBytes;     // of an input row, a multiple of 16
  uint32_t outTileBytes;  // the same tile in a record and in the output, which is less when quantised
  uint32_t tileScales;    // scales a tile, which fill whole words
  uint32_t scalesOffset;
  uint32_t dataOffset;
  uint32_t recordBytes;  // a cell
  uint32_t depth;        // cells of the dispatch ring, or of each reader's ring
  uint32_t linkDepth;    // cells of each link ring and relay ring; 0 on one node
  NetPath path;

  // What `tile` holds of `total`, when each holds `each`. Later tiles may hold nothing.
  EPCCL_HD static uint32_t share(int64_t total, uint32_t each, uint32_t tile) {
    return static_cast<uint32_t>(max<int64_t>(0, min<int64_t>(each, total - int64_t{tile} * each)));
  }

  // Offset of a cell within the bank, in operations that give each reader its own ring.
  EPCCL_HD uint64_t pairCell(int reader, uint32_t cell) const {
    return (static_cast<uint64_t>(reader) * depth + cell) * recordBytes;
  }
  EPCCL_HD uint64_t linkCell(int share, uint32_t cell) const {
    return (static_cast<uint64_t>(share) * linkDepth + cell) * recordBytes;
  }
};

struct DispatchRow {
  int topk;
  int64_t bytes;       // of an input row
  int64_t scaleCount;  // as delivered
  int scaleBytes;      // of one scale
  QuantFormat format;
};

Tiling tileDispatch(const WorkspaceMap& map, const DispatchRow& row, bool split,
                    NetPath path = NetPath::kRelay);
Tiling tileCombine(const WorkspaceMap& map, int64_t rowBytes, int weightGrads, bool split,
                   NetPath path = NetPath::kRelay, const QuantFormat& format = {});
Tiling tileAllToAll(const WorkspaceMap& map);  // always direct

// Ring bytes that a row takes at most in combine, whatever its prefix.
uint64_t stagedRowBound(int64_t rowBytes);

}  // namespace epccl
