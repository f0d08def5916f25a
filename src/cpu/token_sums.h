// The tokens' side of a combine: adds the sums of this node's ranks and of the links to other nodes.
#pragma once

#include "cpu/channel/ring.h"
#include "cpu/rows/combine_rows.h"
#include "cpu/step/header_exchange.h"

namespace epccl::cpu {

class TokenSums {
 public:
  TokenSums(Step& step, const CombineCall& call, const PairSums& own);  // the headers must have arrived

  // The next tile, if all its terms are there.
  void advance(Round& round);

 private:
  // Where the sums of a rank, or of the link to it, are found. Those of a masked rank are zero.
  enum class Supply { kRing, kInPlace, kOwn, kMasked };
  struct Supplier {
    Supply supply;
    HeaderTail header;
    Ring ring;
  };
  // One term of a token's sum.
  struct Part {
    int supplier;
    uint32_t index;  // among this rank's tokens for it
  };

  int supplierOf(const SlotRoute& route) const;
  std::span<const Part> findParts(int64_t token);
  uint32_t itemOf(const Part& part, const CombineTile& tile) const {
    return part.index * step_.tiling().tiles + tile.index;
  }
  int awaitedPeer(std::span<const Part> parts, const CombineTile& tile);
  void sum(std::span<const Part> parts, const CombineTile& tile);
  void add(const Part& part, const CombineTile& tile, Terms& terms);
  float* gradsOf(const CombineTile& tile) const;
  void takeGrads(int supplier, const CombineTile& tile, const std::byte* record) const;
  void finishReading() const;

  Step& step_;
  const CombineCall& call_;
  const PairSums& own_;
  const RowKernels& kernels_;
  const OutputStores stores_;
  const int64_t items_;
  int64_t next_ = 0;
  std::vector<Supplier> suppliers_;  // [R]
  std::array<Part, EPCCL_MAX_TOPK> parts_;
  alignas(64) std::byte ownRecord_[EPCCL_MAX_TOPK * sizeof(float) + kMaxTileBytes];  // bypasses the ring
};

}  // namespace epccl::cpu
