#include "cpu/step/header_exchange.h"

#include <algorithm>
#include <numeric>

namespace epccl::cpu {
namespace {

Signals headerAt(const Step& step, int owner, int peer) {
  return step.signals(owner, step.map().header(step.number(), peer, 0));
}

Signals countsAt(const Step& step, int owner, int peer) {
  return step.signals(owner, step.map().count(step.number(), peer, 0));
}

uint32_t countsInHeader(uint32_t operation, uint32_t experts) {
  return operation <= static_cast<uint32_t>(Operation::kDispatch) ? experts >> 16 : 0;
}

void postHeader(const Step& step, const OutgoingHeader& outgoing, const Signals& header,
                const Signals& counts) {
  for (size_t expert = 0; expert < outgoing.counts.size(); ++expert)
    counts.post(expert, outgoing.counts[expert]);
  for (int index = 0; index < kHostFields; ++index) header.post(index, step.common().fields[index]);
  const HeaderTail& tail = outgoing.tail;
  header.post(kFieldRouting, tail.routing);
  header.post(kFieldPlacement, tail.placement);
  header.post(kFieldCount, tail.count);
  header.post(kFieldLow, static_cast<uint32_t>(tail.wide));
  header.post(kFieldHigh, static_cast<uint32_t>(tail.wide >> 32));  // last, so it stands for all the rest
}

void postToOutbox(const Step& step, int peer, const OutgoingHeader& outgoing) {
  const Signals header = step.proxySignals(step.map().header(step.number(), peer, 0));
  header.post(kLinkItems, outgoing.linkItems);
  header.post(kLinkLastBytes,
              outgoing.lastRecordBytes != 0 ? outgoing.lastRecordBytes : step.tiling().recordBytes);
  postHeader(step, outgoing, header, step.proxySignals(step.map().count(step.number(), peer, 0)));
}

void postCallWords(const Step& step) {
  const CallCommon& common = step.common();
  const Signals words = step.proxySignals(step.proxyMap().call(step.number(), 0));
  words.post(kCallRecordBytes, common.tiling.recordBytes);
  words.post(kCallDepth, common.tiling.linkDepth);
  words.post(kCallPath, static_cast<uint32_t>(common.tiling.path));
  words.post(kCallCounts, countsInHeader(common.fields[kFieldOperation], common.fields[kFieldExperts]));
  words.post(kCallFromRelays, common.operation() == Operation::kCombine);
}

Signals inbox(const Step& step, int box) {
  return step.proxySignals(step.proxyMap().header(step.number(), box, 0));
}

void copyBox(const Step& step, const Signals& box, int source, int member) {
  const uint32_t experts =
      min(countsInHeader(box.value(kFieldOperation), box.value(kFieldExperts)), step.map().countsStride);
  const Signals counts = countsAt(step, member, source);
  for (uint32_t expert = 0; expert < experts; ++expert)
    counts.post(expert, box.value(kHeaderStride + expert));
  const Signals header = headerAt(step, member, source);
  for (int index = 0; index < kHeaderFields; ++index) header.post(index, box.value(index));
}

// Follows the source's path rather than this call's, so that ranks which disagree on it all find out.
void passOn(const Step& step, int source) {
  const Signals own = inbox(step, source);
  if (!own.arrived(kFieldHigh)) return;  // the proxy fills this box last
  const bool direct = own.value(kFieldOperation) == static_cast<uint32_t>(Operation::kAllToAllv) ||
                      own.value(kFieldLayout) >> 8 != 0;
  const NetPath path = direct ? NetPath::kDirect : NetPath::kRelay;
  const std::span group = step.peers().proxy.topology->groupOf(step.rank(), path);
  const auto members = static_cast<int>(group.size());
  for (int member = 0; member < members; ++member) {
    const int pair = relayPair(step.peers().linkTo(source, path), members, member);
    copyBox(step, group[member] == step.rank() ? own : inbox(step, step.ranks() + pair), source,
            group[member]);
  }
}

bool hasJoined(const Step& step, int peer) {
  if (step.isRemote(peer)) passOn(step, peer);
  return headerAt(step, step.rank(), peer).arrived(kFieldHigh);
}

// Other ranks of this node may get the peer's header only from this one.
bool mayRelayFor(const Step& step, int peer) {
  return step.peers().linkTo(peer, NetPath::kRelay).relay == step.rank() &&
         step.peers().proxy.topology->groupOf(step.rank(), NetPath::kRelay).size() > 1;
}

void compareHeader(Step& step, int peer) {
  const Signals own = headerAt(step, step.rank(), step.rank());
  const Signals other = headerAt(step, step.rank(), peer);
  for (int index = 0; index < kAgreedFields; ++index) {
    const uint64_t ours = own.value(index);
    const uint64_t theirs = other.value(index);
    if (ours != theirs)
      step.faults().giveUp(FaultKind::kMismatch, peer, index, static_cast<int64_t>(ours << 32 | theirs));
  }
}

// Who has joined a call, and who is still missing.
class Arrivals {
 public:
  explicit Arrivals(Step& step) : step_(step), missing_(step.ranks()), waits_(step.common().waitNanoseconds) {
    std::iota(missing_.begin(), missing_.end(), 0);
    joined_.reserve(missing_.size());
    if (waits_ != nullptr) began_ = Clock::now();
  }

  void advance(Round& round) {
    round.progressed = std::erase_if(missing_, [&](int peer) { return settle(peer); }) > 0;
    waited_ = true;
    for (const int peer : missing_) round.await(peer);
    // A relay that failed on a mismatch now would leave its group to time out.
    if (std::ranges::none_of(missing_, [&](int peer) { return mayRelayFor(step_, peer); })) compareJoined();
  }

  void compareJoined() {
    for (const int peer : joined_) compareHeader(step_, peer);
    joined_.clear();
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool settle(int peer) {
    if (step_.membership().isMasked(peer)) {
      step_.membership().leaveOut(peer);
    } else if (hasJoined(step_, peer)) {
      joined_.push_back(peer);
    } else {
      return false;
    }
    noteWait(peer);
    return true;
  }

  void noteWait(int peer) const {
    if (waits_ != nullptr && waited_) waits_[peer] += std::chrono::nanoseconds(Clock::now() - began_).count();
  }

  Step& step_;
  std::vector<int> missing_;
  std::vector<int> joined_;  // and not yet compared
  int64_t* waits_;
  Clock::time_point began_;
  bool waited_ = false;
};

}  // namespace

void sendHeaders(const Step& step, const std::function<OutgoingHeader(int peer)>& headerFor) {
  for (int peer = 0; peer < step.ranks(); ++peer) {
    if (step.isRemote(peer)) {
      postToOutbox(step, peer, headerFor(peer));
    } else if (!step.membership().isEvicted(peer)) {
      postHeader(step, headerFor(peer), headerAt(step, peer, step.rank()), countsAt(step, peer, step.rank()));
    }
  }
  if (!step.map().spansNodes()) return;
  postCallWords(step);
  step.wakeProxy();
}

void awaitHeaders(Step& step) {
  Arrivals arrivals(step);
  const std::optional<TimeOut> timeOut = step.tryPump([&](Round& round) { arrivals.advance(round); });
  if (!timeOut) return;
  arrivals.compareJoined();
  step.faults().giveUp(FaultKind::kTimeout, timeOut->peer, timeOut->nanoseconds);
}

HeaderTail headerOf(const Step& step, int peer) {
  if (step.membership().isAbsent(peer)) return {};
  const Signals header = headerAt(step, step.rank(), peer);
  return {header.value(kFieldRouting), header.value(kFieldPlacement), header.value(kFieldCount),
          uint64_t{header.value(kFieldHigh)} << 32 | header.value(kFieldLow)};
}

uint32_t countOf(const Step& step, int peer, int localExpert) {
  return step.membership().isAbsent(peer) ? 0 : countsAt(step, step.rank(), peer).value(localExpert);
}

}  // namespace epccl::cpu
