// Stands in for a GEMM that is still writing a combine's rows, and raises their counters as it goes.
#pragma once

#include <functional>
#include <future>
#include <map>
#include <vector>

#include "reference/routing.h"
#include "support/block.h"
#include "support/rank.h"

namespace epccl::test {

// A row is NaN until it is written, and a counter one short of its target. One that stands for no row stays
// so.
class RowWriter {
 public:
  static constexpr int32_t kTarget = 56;

  // `rows` has the image of what is to be written to `memory`.
  RowWriter(Rank& rank, const reference::Routing& routing, int64_t counterRows, const Buffer& rows,
            void* memory);

  const int32_t* counters() const { return counters_.address<int32_t>(); }

  // Takes all rows back. The routing must fit the buffers.
  void reset(const reference::Routing& routing);
  // Those under the counters that `picks` chooses, from any thread.
  void write(const std::function<bool(int64_t counter)>& picks);
  // All of them on another thread, in a few bursts and in random order.
  std::future<void> writeSoon(uint64_t seed);

 private:
  void upload();

  Rank& rank_;
  const int64_t counterRows_;
  const Buffer& rows_;
  std::byte* const memory_;
  std::byte* const staging_;  // where rows are put together
  Block block_;
  Buffer& counters_;
  std::map<int64_t, std::vector<int64_t>> unwritten_;  // each counter's rows
};

}  // namespace epccl::test
