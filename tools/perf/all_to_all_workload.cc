#include <algorithm>
#include <cstring>
#include <numeric>

#include "perf/rows.h"
#include "perf/workload.h"
#include "reference/workload.h"

namespace epccl::perf {
namespace {

// Uniform routing gives every peer the same share, as nccl-tests' alltoall does. The others give shares of
// 1 to R parts, rotated so that all ranks still send and receive the same total.
std::vector<int64_t> countsOf(int rank, int ranks, int64_t elements, reference::Distribution routing) {
  std::vector<int64_t> counts(ranks, elements / ranks);
  if (routing == reference::Distribution::kUniform) return counts;
  const int64_t parts = int64_t{ranks} * (ranks + 1) / 2;
  for (int peer = 0; peer < ranks; ++peer) counts[peer] = elements * ((rank + peer) % ranks + 1) / parts;
  return counts;
}

class AllToAllWorkload final : public Workload {
 public:
  AllToAllWorkload(Rank& rank, const Options& options, int64_t bytes)
      : rank_(rank),
        device_(rank.device()),
        type_(options.type),
        counts_(countsOf(rank.index(), rank.count(), bytes / type_.bytes, options.routing)),
        elements_(std::reduce(counts_.begin(), counts_.end())),
        send_(device_.allocate(elements_ * type_.bytes)),
        receive_(device_.allocate(send_.bytes)),
        sendCounts_(device_.upload(counts_)),
        receiveCounts_(allocateRows(device_, ncclInt64, 1, rank.count())) {
    forEachPeer(send_,
                [&](int peer, const Rows& part) { fillRows(device_, part, message(rank.index(), peer)); });
  }

  [[nodiscard]] int64_t inputBytes() const override { return send_.bytes; }

  std::vector<Operation> operations(int /*sms*/) override {
    const auto enqueue = [this] {
      rank_.check(
          epcclAllToAllv(send_.data(), elements_, sendCounts_.data<int64_t>(), receive_.data(), elements_,
                         receiveCounts_.buffer.data<int64_t>(), type_.id, rank_.comm(), device_.stream()),
          "epcclAllToAllv");
    };
    return {operation(enqueue, [this] { return wrongInData() + wrongInCounts(); })};
  }

  Operation baseline(NcclExchange& nccl) override {
    return operation([&] { nccl.exchange(send_.data(), counts_, receive_.data(), counts_, type_.bytes); },
                     [this] { return wrongInData(); });
  }

 private:
  static constexpr int64_t kPieceElements = 4096;

  Operation operation(Work enqueue, std::function<int64_t()> wrong) const {
    const auto poison = [this] {
      device_.fill(receive_, kPoison);
      device_.fill(receiveCounts_.buffer, kPoison);
    };
    std::vector<int64_t> bytes(counts_.size());
    for (int peer = 0; peer < rank_.count(); ++peer) {
      if (rank_.nodes().apart(rank_.index(), peer)) bytes[peer] = counts_[peer] * type_.bytes;
    }
    return {"alltoallv", std::move(enqueue),           poison, std::move(wrong), 2 * send_.bytes,
            send_.bytes, {{"alltoallv", bytes, bytes}}};
  }

  void forEachPeer(const Buffer& buffer, const std::function<void(int, const Rows&)>& visit) const {
    std::byte* start = buffer.data();
    for (int peer = 0; peer < rank_.count(); ++peer) {
      const int64_t bytes = counts_[peer] * type_.bytes;
      visit(peer, {{{buffer.memory, start}, bytes}, type_.id, kPieceElements});
      start += bytes;
    }
  }

  [[nodiscard]] RowMaker message(uint64_t source, uint64_t destination) const {
    return [=, this](uint64_t piece, void* row) {
      reference::fillRandom(reference::mix({source, destination, piece}), type_.id, kPieceElements, row);
    };
  }

  [[nodiscard]] int64_t wrongInData() const {
    int64_t wrong = 0;
    forEachPeer(receive_, [&](int peer, const Rows& part) {
      wrong += countWrong(device_, part, message(peer, rank_.index()));
    });
    return wrong;
  }

  [[nodiscard]] int64_t wrongInCounts() const {
    return countWrong(device_, receiveCounts_, [&](int64_t, void* row) {
      std::memcpy(row, counts_.data(), receiveCounts_.rowBytes());
    });
  }

  Rank& rank_;
  Device& device_;
  DataType type_;
  std::vector<int64_t> counts_;  // sent to each peer, and equally received from it
  int64_t elements_;
  Buffer send_;
  Buffer receive_;
  Buffer sendCounts_;
  Rows receiveCounts_;
};

}  // namespace

std::unique_ptr<Workload> makeAllToAllWorkload(Rank& rank, const Options& options, int64_t bytes) {
  return std::make_unique<AllToAllWorkload>(rank, options, bytes);
}

}  // namespace epccl::perf
