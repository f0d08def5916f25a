#pragma once

#include "perf/rank.h"

namespace epccl::perf {

// Collective: rank 0 prints how long each rank has waited for each other one, and which was awaited longest.
void printWaits(Rank& rank);

}  // namespace epccl::perf
