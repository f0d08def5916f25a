#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

namespace epccl {

// The ranks that are there, out of all that a communicator has room for. While they set themselves up they go
// by their places in it, which have no gaps.
struct Roster {
  static Roster ofFirst(int count, int ranks) {
    Roster roster{ranks, std::vector<int>(count)};
    std::iota(roster.members.begin(), roster.members.end(), 0);
    return roster;
  }

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  [[nodiscard]] bool isFull() const { return size() == ranks; }
  [[nodiscard]] bool has(int rank) const { return std::ranges::binary_search(members, rank); }
  [[nodiscard]] int placeOf(int member) const {
    return static_cast<int>(std::ranges::lower_bound(members, member) - members.begin());
  }

  int ranks = 0;
  std::vector<int> members;  // in rising order
};

}  // namespace epccl
