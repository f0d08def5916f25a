#pragma once

namespace epccl::bootstrap {

// Raises this process's soft limit on descriptors, as far as the hard one allows, if it is low for `ranks`
// and so many connections between nodes.
void allowDescriptorsFor(int ranks, int connections = 0);

}  // namespace epccl::bootstrap
