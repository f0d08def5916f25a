// What a rank lays out in its bank for a zero-copy call, in place of records. In a dispatch that is where its
// peers are to write their rows, and the slots of the rows that it writes itself. In a combine it is where
// they are to read its experts' rows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/tiling.h"
#include "protocol/workspace.h"

namespace epccl {

// A rank's output, at the addresses that one source has for it.
struct alignas(16) OutputAddresses {
  std::byte* rows;
  std::byte* scales;
};

// A dispatch's, as byte offsets into the bank. They follow from agreed values, so they are the same on all
// ranks.
struct ManifestMap {
  uint32_t maxTokens;  // a larger batch is staged
  // The OutputAddresses for each source, [R], come first.
  uint64_t firstRows;  // int32 [R, L] the row for each source's first slot of each expert, or its first pair
  uint64_t slots;      // RecordSlot [maxTokens, K]
  uint64_t tokens;     // int32 [R, maxTokens] the token of each pair with each rank

  static ManifestMap make(const WorkspaceMap& map, int topk, int localExperts) {
    ManifestMap manifest{};
    manifest.firstRows = map.ranks * sizeof(OutputAddresses);
    manifest.slots = roundUp(manifest.firstRows + sizeof(int32_t) * map.ranks * localExperts, uint64_t{128});
    const uint64_t tokenBytes = topk * sizeof(RecordSlot) + map.ranks * sizeof(int32_t);
    manifest.maxTokens = min<uint64_t>((map.bankBytes - manifest.slots) / tokenBytes, INT32_MAX);
    manifest.tokens = manifest.slots + sizeof(RecordSlot) * manifest.maxTokens * topk;
    return manifest;
  }
};

// A combine's manifest has one of these for each reader, [R], and then the ListedRows, [pairs, K].
struct alignas(16) OfferedRows {
  const std::byte* rows;  // at the address that this reader has for them
  uint32_t firstPair;
  uint32_t pairs;  // later ones were dropped
};

struct alignas(8) ListedRow {
  int32_t row;  // -1: the slot is another rank's, or was dropped
  float weight;
};

inline uint64_t combineManifestBytes(int ranks, int64_t pairs, int topk) {
  return ranks * sizeof(OfferedRows) + pairs * topk * sizeof(ListedRow);
}

}  // namespace epccl
