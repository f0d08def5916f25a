// How records reach a rank of the same node, which reads them from the writer's workspace.
#pragma once

#include "cpu/channel/ring.h"

namespace epccl::cpu {

// In combine and all-to-all, where each reader has its own ring.
inline Ring pairRing(const Step& step, int writer, int reader) {
  return {step,
          Ring::Kind::kPair,
          {writer, reader},
          step.ring(writer) + step.tiling().pairCell(reader, 0),
          step.tiling().depth,
          step.signals(reader, step.map().ready(step.number(), writer, 0)),
          step.signals(writer, step.map().credit(step.number(), reader, 0))};
}

// In dispatch, where a source stages an item once for all its readers. `item` counts all of the source's
// items, and `pairItem` only those for one reader.
class SharedRings {
 public:
  explicit SharedRings(const Step& step) : step_(step), tiling_(step.tiling()) {}

  // ---- For the source.
  std::byte* record(int64_t item) const { return recordAt(step_.rank(), item % tiling_.depth); }
  void announce(int64_t item, int reader, uint32_t pairItem) const {
    step_.post(reader, step_.map().ready(step_.number(), step_.rank(), pairItem),
               readyValue(pairItem, item % tiling_.depth));
  }
  bool isReleased(int reader, uint32_t pairItem) const {
    return isCredited(step_.peek(step_.map().credit(step_.number(), reader, pairItem)), step_.number(),
                      pairItem);
  }

  // ---- For a reader.
  const std::byte* poll(int source, uint32_t pairItem) const {  // null until it has arrived
    const uint64_t ready = step_.peek(step_.map().ready(step_.number(), source, pairItem));
    return isReady(ready, step_.number(), pairItem) ? recordAt(source, cellOf(ready)) : nullptr;
  }
  void release(int source, uint32_t pairItem) const {
    step_.post(source, step_.map().credit(step_.number(), step_.rank(), pairItem), pairItem);
  }

 private:
  std::byte* recordAt(int owner, uint64_t cell) const {
    return step_.ring(owner) + cell * tiling_.recordBytes;
  }

  const Step& step_;
  const Tiling& tiling_;
};

}  // namespace epccl::cpu
