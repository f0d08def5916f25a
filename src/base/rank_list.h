#pragma once

#include <span>
#include <string>

namespace epccl {

// "rank 3" or "ranks 0, 2-5", from ranks in rising order.
inline std::string listRanks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (first > 0) text += ", ";
    text += std::to_string(ranks[first]);
    if (last > first) text.append("-").append(std::to_string(ranks[last]));
  }
  return text;
}

}  // namespace epccl
