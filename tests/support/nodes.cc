#include "support/nodes.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "support/require.h"

namespace epccl::test {
namespace {

std::vector<int> numbersIn(const std::string& text, char separator) {
  std::vector<int> numbers;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    if (part.empty() || part.find_first_not_of("0123456789") != std::string::npos) {
      throw Failure(join({"'", text, "' does not describe nodes, as 2x4, 3+1 and 0,1,0,1 do"}));
    }
    numbers.push_back(std::stoi(part));
  }
  return numbers;
}

std::vector<int> renumbered(std::vector<int> nodeOfRank) {
  std::map<int, int> numbers;
  for (int& node : nodeOfRank) node = numbers.try_emplace(node, numbers.size()).first->second;
  return nodeOfRank;
}

}  // namespace

std::vector<int> parseNodes(const std::string& text) {
  if (text.find(',') != std::string::npos) return renumbered(numbersIn(text, ','));
  const bool even = text.find('x') != std::string::npos;
  std::vector<int> sizes = numbersIn(text, even ? 'x' : '+');
  if (even) sizes = std::vector<int>(sizes.front(), sizes.back());
  std::vector<int> nodeOfRank;
  for (int node = 0; node < std::ssize(sizes); ++node) nodeOfRank.insert(nodeOfRank.end(), sizes[node], node);
  return nodeOfRank;
}

std::vector<int> resizeNodes(const std::vector<int>& nodeOfRank, int ranks) {
  std::vector<int> resized(ranks);
  if (nodeOfRank.empty()) return resized;
  for (int rank = 0; rank < ranks; ++rank) {
    resized[rank] = nodeOfRank[(2 * rank + 1) * std::ssize(nodeOfRank) / (2 * int64_t{ranks})];
  }
  if (std::ranges::max(nodeOfRank) > 0 && std::ranges::count(resized, resized[0]) == ranks) ++resized.back();
  return renumbered(resized);
}

std::string hostIds(const std::vector<int>& nodeOfRank) {
  std::string ids;
  for (const int node : nodeOfRank) ids += join({ids.empty() ? "" : ",", node});
  return ids;
}

}  // namespace epccl::test
