// How a test's ranks are split into nodes, all on this machine.
#pragma once

#include <string>
#include <vector>

namespace epccl::test {

// The node of each rank, numbered from 0. "2x4" is two nodes of four ranks, "3+1" gives each node's size, and
// "0,1,0,1" each rank's node.
std::vector<int> parseNodes(const std::string& text);

// The nearest thing for another number of ranks. Several nodes never become one, except for a lone rank.
std::vector<int> resizeNodes(const std::vector<int>& nodeOfRank, int ranks);

// The value of EPCCL_HOSTID that makes these nodes.
std::string hostIds(const std::vector<int>& nodeOfRank);

}  // namespace epccl::test
