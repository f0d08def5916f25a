// One queue pair to each rank. Its order keeps an add behind the writes before it, and the target's CPU does
// nothing.
#include "plugin/verbs/carrier.h"

#include <algorithm>
#include <deque>

#include "base/error.h"
#include "base/settings.h"
#include "net/verbs/queue_pair.h"
#include "net/verbs/watcher.h"

namespace epccl::plugin::verbs {
namespace {

using namespace net::verbs;

constexpr unsigned kRemoteAccess =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;

class QueuePairCarrier final : public Carrier {
 public:
  QueuePairCarrier(const Port& port, const Team& team)
      : port_(port),
        team_(team),
        sinkRegion_(port.adapter->pin({sink_.get(), sizeof(Sink)}, IBV_ACCESS_LOCAL_WRITE)) {
    const ibv_device_attr& limits = port.adapter->limits();
    if (limits.atomic_cap == IBV_ATOMIC_NONE)
      fail(ncclSystemError, "{} has no atomic operations, which the signals of NCCL's device API need",
           port.name());
    const auto readDepth = std::ranges::min(team.gather(static_cast<uint8_t>(
        std::clamp(std::min(limits.max_qp_rd_atom, limits.max_qp_init_rd_atom), 1, 16))));
    const auto depth =
        static_cast<uint32_t>(std::min({256, limits.max_qp_wr, limits.max_cqe / team.ranks() - 1}));
    completions_ = port.adapter->createCompletionQueue(size_t{depth + 1} * team.ranks(), watched_);

    ConnectionInfo info = connectionInfoAt(port);
    chooseService(info, -1);
    std::vector<net::Details> ours;
    lines_.reserve(team.ranks());
    for (int peer = 0; peer < team.ranks(); ++peer) {
      const QueuePair::Shape shape{static_cast<uint32_t>(peer), depth, 1, kRemoteAccess, readDepth};
      const Line& line = lines_.emplace_back(Line{QueuePair(port, completions_.get(), &watched_, shape)});
      info.qpNumbers[0] = line.pair.number();
      info.ece = line.pair.ece();
      ours.push_back(detailsOf(info));
    }
    const std::vector<net::Details> theirs = team.exchange(ours);
    for (int peer = 0; peer < team.ranks(); ++peer) {
      const ConnectionInfo remote = connectionInfoIn(theirs[peer], team.addressOf(peer));
      checkReachable(port, info, remote, team.addressOf(peer));
      lines_[peer].pair.connect(info, peer == team.rank() ? info : remote, remote.qpNumbers[0],
                                Retries::fromSettings());
      largestPiece_ = std::min({largestPiece_, info.largestPiece, remote.largestPiece});
    }
    (void)team.gather(uint8_t{});  // All pairs are ready.
  }

  std::shared_ptr<const net::Region> expose(const net::Memory& memory, Usage usage) override {
    const bool relaxes = !usage.isOrdered && settings::integer("EPCCL_IB_PCI_RELAXED_ORDERING") != 0;
    return port_.adapter->registerAlone(
        memory, IBV_ACCESS_LOCAL_WRITE | kRemoteAccess | (relaxes ? IBV_ACCESS_RELAXED_ORDERING : 0));
  }

  void post(int peer, const Operation& operation) override {
    if (lines_[peer].backlog.empty()) busy_.push_back(peer);
    lines_[peer].backlog.push_back(operation);
  }

  void progress() override {
    std::erase_if(busy_, [&](int peer) { return issue(lines_[peer]); });
    if (inFlight_ == 0) return;
    std::array<ibv_wc, 64> polled;  // Only the first `count` are set.
    const int count = ibv_poll_cq(completions_.get(), polled.size(), polled.data());
    if (count < 0) fail(ncclSystemError, "{}: the completion queue is broken; see dmesg", port_.name());
    for (const ibv_wc& completion : std::span(polled.data(), count)) {
      const auto peer = static_cast<int>(QueuePair::indexOf(completion));
      if (completion.status != IBV_WC_SUCCESS)
        failFor(peer, describeFailure(completion.status, completion.vendor_err));
      inFlight_ -= lines_[peer].pair.retire(completion.wr_id).requests;
    }
    // Some devices retry for ever.
    if (count != 0 || silentSince_ == 0) silentSince_ = inFlight_ != 0 ? coarseNow() : 0;
    if (count != 0 || coarseNow() - silentSince_ <= timeout_) return;
    const auto silent =
        std::ranges::find_if(lines_, [](const Line& line) { return line.pair.awaitsCompletion(); });
    failFor(static_cast<int>(silent - lines_.begin()), describeSilence(timeout_));
  }

 private:
  struct alignas(4096) Sink {  // For what adds and flushes read. Fork protection works on pages.
    uint64_t word;
  };
  struct Line {
    QueuePair pair;
    std::deque<Operation> backlog;
  };

  [[noreturn]] void failFor(int peer, const std::string& reason) const {
    fail(ncclRemoteError, "{}, rank {} on {}: {}", port_.name(), peer, team_.addressOf(peer).host(), reason);
  }

  // With one doorbell. Says whether that was all.
  bool issue(Line& line) {
    for (; !line.backlog.empty() && line.pair.hasRoom(); ++inFlight_) {
      if (addPiece(line.pair, line.backlog.front())) line.backlog.pop_front();
    }
    line.pair.postChain(true);
    return line.backlog.empty();
  }

  // Says whether it was the last.
  bool addPiece(QueuePair& pair, Operation& operation) const {
    using enum Operation::Kind;
    QueuePair::Request request{.opcode = operation.kind == kPut   ? IBV_WR_RDMA_WRITE
                                         : operation.kind == kAdd ? IBV_WR_ATOMIC_FETCH_AND_ADD
                                                                  : IBV_WR_RDMA_READ,
                               .local = {reinterpret_cast<uintptr_t>(sink_.get()),
                                         operation.kind == kAdd ? 8U : 1U, sinkRegion_->lkey},
                               .remoteAddress = operation.remote.address,
                               .remoteKey = operation.remote.key,
                               .addend = operation.amount};
    const bool moves = operation.kind == kPut || operation.kind == kGet;
    if (moves) {
      const auto bytes = static_cast<uint32_t>(std::min<uint64_t>(operation.amount, largestPiece_));
      request.local = {operation.local.address, bytes, operation.local.key};
      operation.local.address += bytes;
      operation.remote.address += bytes;
      operation.amount -= bytes;
    }
    const bool isLast = !moves || operation.amount == 0;
    if (isLast) request.unfinished = operation.unfinished;
    pair.add(request);
    return isLast;
  }

  Port port_;
  const Team& team_;
  double timeout_ = settings::seconds("EPCCL_TIMEOUT");
  std::unique_ptr<Sink> sink_ = std::make_unique<Sink>();
  Owned<ibv_mr> sinkRegion_;
  Watched
      watched_;  // Where another connection's watcher notes the queues' events, which completions report too.
  Owned<ibv_cq> completions_;
  std::vector<Line> lines_;  // By rank.
  std::vector<int> busy_;    // Ranks with a backlog.
  uint32_t largestPiece_ = 1 << 30;
  uint64_t inFlight_ = 0;
  double silentSince_ = 0;
};

}  // namespace

std::unique_ptr<Carrier> makeCarrier(const Port& port, const Team& team) {
  return std::make_unique<QueuePairCarrier>(port, team);
}

}  // namespace epccl::plugin::verbs
