// Seeded steps over everything that a caller can vary. All ranks pass the same seed and budget, which bounds
// the slots of all ranks times the hidden size.
#pragma once

#include <span>

#include "support/step.h"

namespace epccl::test {

struct RandomStep {
  epcclShape_t shape;
  RoutingPtr unbounded;  // as if everything fitted
  RoutingPtr routing;
  bool routeFirst;  // then the dispatch reuses the routing
  DispatchOptions route;
  DispatchOptions dispatch;
  CombineOptions combine;
};

// Decode steps have a few tokens, and only the options that the kernels for small batches take. In a
// zero-copy step most ranks have registered rows, and none an option that would stage all its rows.
enum class StepKind { kAny, kDecode, kZeroCopy };

// `registered` is from epcclMemAlloc.
RandomStep drawStep(const Rank& rank, uint64_t seed, int64_t budget, std::span<std::byte> registered,
                    StepKind kind = StepKind::kAny);

std::string describe(const reference::Routing& routing, int rank, const DispatchOptions& dispatch,
                     const CombineOptions& combine);

// It shares the rings with the steps, whose records have other sizes.
void runRandomAllToAll(Rank& rank, uint64_t seed, int64_t budget);

}  // namespace epccl::test
