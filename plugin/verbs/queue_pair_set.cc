#include "plugin/verbs/queue_pair_set.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "net/verbs/connection_info.h"

namespace epccl::plugin::verbs {

QueuePairSet::QueuePairSet(const Port& port, const SocketAddress& peer)
    : port_(port),
      peer_(peer),
      retries_(net::verbs::Retries::fromSettings()),
      timeout_(settings::seconds("EPCCL_TIMEOUT")),
      local_(net::verbs::connectionInfoAt(port)),
      watcher_(port.adapter->watcher()),
      table_(std::make_unique<ClearToSendTable>()),
      tableRegion_(port.adapter->pin({table_.get(), sizeof(ClearToSendTable)},
                                     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)) {
  local_.memoryAddress = reinterpret_cast<uintptr_t>(table_.get());
  local_.memoryKey = tableRegion_->rkey;
  watched_.port = port.number;
  watched_.gid = local_.gid;
  watched_.retrySeconds = std::min(retries_.seconds(), timeout_);
}

QueuePairSet::QueuePairSet(const Port& port, const SocketAddress& peer, const Options& options)
    : QueuePairSet(port, peer) {
  chooseService(local_, options.trafficClass);
  createQueues(false, false);
}

QueuePairSet::QueuePairSet(const Port& port, const SocketAddress& peer, const Options& options,
                           const Details& sender)
    : QueuePairSet(port, peer) {
  const ConnectionInfo theirs = net::verbs::connectionInfoIn(sender, peer);
  local_.trafficClass = theirs.trafficClass;
  local_.serviceLevel = theirs.serviceLevel;
  local_.qpCount = theirs.qpCount;
  createQueues(true, options.flushes);
  connect(sender);
  if (QueuePair* self = loop()) self->connect(local_, local_, self->number(), retries_);
}

QueuePairSet::~QueuePairSet() { watcher_->remove(watched_); }

void QueuePairSet::createQueues(bool receives, bool withLoop) {
  const ibv_device_attr& limits = port_.adapter->limits();
  const auto pairs = static_cast<uint32_t>(qpCount() + (withLoop ? 1 : 0));
  // Every place in every queue may hold a completion at once, when an error flushes them.
  const uint32_t most =
      std::min(static_cast<uint32_t>(limits.max_qp_wr), static_cast<uint32_t>(limits.max_cqe) / (2 * pairs));
  const uint32_t deep = std::min<uint32_t>(kMostSends, most);
  const uint32_t sendDepth = receives ? std::min<uint32_t>(2 * kMostReceives, most) : deep;
  const uint32_t receiveDepth = receives ? deep : 1;

  completions_ = port_.adapter->createCompletionQueue(size_t{pairs} * (sendDepth + receiveDepth), watched_);

  pairs_.reserve(pairs);
  for (uint32_t index = 0; index < qpCount(); ++index) {
    QueuePair& pair =
        pairs_.emplace_back(port_, completions_.get(), &watched_,
                            QueuePair::Shape{index, sendDepth, receiveDepth, IBV_ACCESS_REMOTE_WRITE});
    local_.qpNumbers[index] = pair.number();
    if (receives) pair.postReceives(receiveDepth);
  }
  local_.ece = pairs_.front().ece();
  if (withLoop) {
    pairs_.emplace_back(port_, completions_.get(), &watched_,
                        QueuePair::Shape{pairs - 1, sendDepth, 1, IBV_ACCESS_REMOTE_READ});
  }
}

Details QueuePairSet::describe() const { return detailsOf(local_); }

void QueuePairSet::connect(const Details& peer) {
  remote_ = net::verbs::connectionInfoIn(peer, peer_);
  checkReachable(port_, local_, remote_, peer_);
  for (size_t index = 0; index < qpCount(); ++index) {
    pairs_[index].connect(local_, remote_, remote_.qpNumbers[index], retries_);
  }
  local_.ece = pairs_.front().ece();
  logInfo("{}: GID {} to GID {} of {}, MTU {}, {} queue pairs", port_.name(), local_.gid.toString(),
          remote_.gid.toString(), peer_.host(), net::verbs::mtuBytes(std::min(local_.mtu, remote_.mtu)),
          qpCount());
}

void QueuePairSet::attach(Socket socket) {
  socket_ = std::move(socket);
  watched_.socket = socket_.fd();
  watcher_->add(watched_);
}

std::span<const ibv_wc> QueuePairSet::poll() {
  if (failedStatus_ != IBV_WC_SUCCESS) failCompletion();
  const int count = ibv_poll_cq(completions_.get(), static_cast<int>(polled_.size()), polled_.data());
  if (count < 0) failWith("the completion queue is broken; see dmesg");
  if (count == 0) {
    checkHealth();
    return {};
  }
  waitingSince_ = 0;
  size_t arrivals = 0;
  for (const ibv_wc& completion : std::span(polled_.data(), static_cast<size_t>(count))) {
    if (completion.status != IBV_WC_SUCCESS) {
      failedStatus_ = completion.status;
      vendorError_ = completion.vendor_err;
      break;
    }
    QueuePair& pair = pairs_[QueuePair::indexOf(completion)];
    if (completion.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
      pair.postReceives(1);
      polled_[arrivals++] = completion;
    } else {
      pair.retire(completion.wr_id);
    }
  }
  return {polled_.data(), arrivals};
}

void QueuePairSet::checkHealth() {
  const bool owed = std::any_of(pairs_.begin(), pairs_.end(), std::mem_fn(&QueuePair::awaitsCompletion));
  // A flush is local, and still finishes after the peer has left.
  const bool flushing = loop() != nullptr && loop()->awaitsCompletion();
  if (watched_.broken.ringing()) failWith(watched_.broken.reason());
  if (watched_.portDown.ringing()) failWith(watched_.portDown.reason());
  if (watched_.peerGone.ringing() && !flushing) failWith(watched_.peerGone.reason());

  // Some devices retry for ever.
  if (!owed) return;
  if (waitingSince_ == 0) waitingSince_ = net::verbs::coarseNow();
  if (net::verbs::coarseNow() - waitingSince_ > timeout_) {
    failWith(net::verbs::describeSilence(timeout_));
  }
}

void QueuePairSet::failCompletion() const {
  failWith(net::verbs::describeFailure(failedStatus_, vendorError_));
}

void QueuePairSet::failWith(std::string_view reason) const {
  fail(ncclRemoteError, "{}, peer {} at GID {}: {}", port_.name(), peer_.host(), remote_.gid.toString(),
       reason);
}

}  // namespace epccl::plugin::verbs
