#pragma once

#include <memory>
#include <vector>

#include "engine/allocator.h"
#include "memory/handle_exchange.h"
#include "protocol/topology.h"

namespace epccl::memory {

// [R] one rank's view of a block on each rank; null where a rank has none.
using Blocks = std::vector<std::unique_ptr<Memory>>;

// Collective: gives the ranks of this node `own`, which may be empty, and maps theirs. Unless every rank can
// map every block of its node, it throws on all ranks, listing the pairs that cannot. `topology` is of
// the places in the bootstrap's roster.
Blocks mapBlocks(HandleExchange& exchange, const Topology& topology, Allocator& allocator,
                 const ShareableHandle* own);
// The same, with this rank's block among them.
Blocks shareBlocks(HandleExchange& exchange, const Topology& topology, Allocator& allocator,
                   ShareableMemory own);

}  // namespace epccl::memory
