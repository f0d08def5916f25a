#include "perf/waits.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace epccl::perf {

void printWaits(Rank& rank) {
  std::vector<int64_t> own(rank.count());
  rank.device().copyNow(own.data(), rank.waits().data(), rank.waits().bytes);
  std::vector<std::vector<double>> columns;  // [awaited][waiting], in milliseconds
  std::vector<double> means;
  for (const int64_t nanoseconds : own) {
    const std::vector<double>& column =
        columns.emplace_back(rank.gather(static_cast<double>(nanoseconds) / 1e6));
    means.push_back(std::reduce(column.begin(), column.end()) / std::max(rank.count() - 1, 1));
  }
  if (rank.index() != 0) return;

  fmt::print(
      "# Milliseconds that the rank of each row waited, in all, for that of each column to join a call\n#    "
      " ");
  for (int awaited = 0; awaited < rank.count(); ++awaited) fmt::print(" {:9}", awaited);
  for (int waiting = 0; waiting < rank.count(); ++waiting) {
    fmt::print("\n# {:4}", waiting);
    for (const std::vector<double>& column : columns) fmt::print(" {:9.2f}", column[waiting]);
  }
  fmt::print("\n# mean {:9.2f}\n# Awaited longest: rank {}\n", fmt::join(means, " "),
             std::ranges::max_element(means) - means.begin());
}

}  // namespace epccl::perf
