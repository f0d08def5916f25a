// Counts this rank's ids in stream order. It is local, and touches no workspace.
#pragma once

#include "protocol/id_counts.h"

namespace epccl::gpu {

void preloadIdCountsKernel();
void launchIdCounts(const IdCountsCall& call, cudaStream_t stream);

}  // namespace epccl::gpu
