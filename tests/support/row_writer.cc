#include "support/row_writer.h"

#include <algorithm>

#include "reference/workload.h"

namespace epccl::test {
namespace {

int64_t blocksOf(const reference::Arrivals& arrivals, int64_t counterRows) {
  return (arrivals.capacity + counterRows - 1) / counterRows;
}

int64_t counterCount(const reference::Routing& routing, int rank, int64_t counterRows) {
  const reference::Shape& shape = routing.shape();
  if (counterRows == 0) return shape.localExperts;
  return blocksOf(routing.arrivals(rank), counterRows) *
         (shape.layout == epcclMasked ? shape.localExperts : 1);
}

}  // namespace

// A GPU's rows are put together in the mirror that only the check of the result uses.
RowWriter::RowWriter(Rank& rank, const reference::Routing& routing, int64_t counterRows, const Buffer& rows,
                     void* memory)
    : rank_(rank),
      counterRows_(counterRows),
      rows_(rows),
      memory_(static_cast<std::byte*>(memory)),
      staging_(rank.onGpu ? const_cast<std::byte*>(rows.found()) : memory_),
      block_(rank.engine),
      counters_(block_.add("in.counters", ncclInt32, counterCount(routing, rank.id, counterRows))) {
  reset(routing);
}

void RowWriter::reset(const reference::Routing& routing) {
  const reference::Arrivals& arrivals = routing.arrivals(rank_.id);
  unwritten_.clear();
  for (const reference::Row& row : arrivals.rows) {
    if (row.source < 0) continue;
    const int64_t counter = counterRows_ == 0
                                ? routing.targets(row.source, row.token)[row.slot].localExpert
                                : row.index / arrivals.capacity * blocksOf(arrivals, counterRows_) +
                                      row.index % arrivals.capacity / counterRows_;
    unwritten_[counter].push_back(row.index);
  }
  block_.reset();
  for (int64_t counter = 0; counter < counters_.rows(); ++counter) counters_.setInteger(counter, kTarget - 1);
  block_.upload();
  std::fill_n(staging_, rows_.bytes(), std::byte{Block::kNan});
  upload();
}

void RowWriter::write(const std::function<bool(int64_t)>& picks) {
  std::erase_if(unwritten_, [&](const auto& entry) {
    const auto& [counter, rows] = entry;
    if (!picks(counter)) return false;
    for (const int64_t row : rows)
      std::copy_n(rows_.image(row), rows_.rowBytes(), staging_ + row * rows_.rowBytes());
    const auto reached = static_cast<int32_t>(kTarget + counter % 2);
    counters_.setInteger(counter, reached);
    if (!rank_.onGpu)
      std::atomic_ref(counters_.address<int32_t>()[counter]).store(reached, std::memory_order_release);
    return true;
  });
  upload();
}

void RowWriter::upload() {
  if (!rank_.onGpu) return;
  rank_.engine.select();
  rank_.engine.copy(memory_, staging_, rows_.bytes());
  block_.upload();
}

std::future<void> RowWriter::writeSoon(uint64_t seed) {
  return std::async(std::launch::async, [this, seed] {
    reference::Random random(seed);
    for (const double share : {0.3, 0.7, 1.0}) {
      rank_.lag(static_cast<int>(random.between(0, 3)));
      write([&](int64_t /*counter*/) { return share == 1 || random.chance(share); });
    }
  });
}

}  // namespace epccl::test
