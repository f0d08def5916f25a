#include "net/rails.h"

#include <sys/epoll.h>

#include <algorithm>
#include <future>
#include <mutex>

#include "base/error.h"

namespace epccl::net {
namespace {

// A peer that leaves closes all its lanes at once. If one stays open for this long, another has failed.
constexpr double kPartingSeconds = 0.5;

}  // namespace

class Rails::Merger final : public Handler {
 public:
  Merger(Rails& rails, Handler& handler) : rails_(rails), handler_(handler) {}

  void onPut(int peer, uint32_t tag) override { handler_.onPut(peer, tag); }
  void onControl(int peer, std::string_view message) override { handler_.onControl(peer, message); }
  void onClosed(int peer, const std::optional<std::string>& closeMessage,
                const std::string& reason) override {
    Parting& parting =
        rails_.partings_.try_emplace(peer, Parting{Deadline::after(kPartingSeconds), reason}).first->second;
    ++parting.closedLanes;
    if (closeMessage) parting.closeMessage = closeMessage;
  }

 private:
  Rails& rails_;
  Handler& handler_;
};

Rails::Rails(const Devices& devices, const RailMap& map, RmaConfig config)
    : config_(std::move(config)), lanes_(config_.ranks) {
  std::map<uint16_t, std::vector<std::pair<int, uint16_t>>> peersOfDevice;
  for (const int peer : config_.peers) {
    for (const RailMap::Lane& lane : map.lanes(config_.rank, peer))
      peersOfDevice[lane.ours].emplace_back(peer, lane.theirs);
  }
  for (const auto& [device, peers] : peersOfDevice) {
    Rail& rail = rails_.emplace_back(Rail{device, std::vector<uint16_t>(config_.ranks)});
    RmaConfig share = config_;
    share.peers.clear();
    for (const auto& [peer, theirs] : peers) {
      share.peers.push_back(peer);
      rail.deviceOfPeer[peer] = theirs;
    }
    rail.endpoint = devices_.emplace_back(devices.at(device))->makeRmaEndpoint(share);
    for (const int peer : share.peers) lanes_[peer].endpoints.at(lanes_[peer].count++) = rail.endpoint.get();
  }
  if (rails_.size() == 1) return;
  events_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
  for (const Rail& rail : rails_) {
    epoll_event event{.events = EPOLLIN};
    if (!events_ || epoll_ctl(events_.get(), EPOLL_CTL_ADD, rail.endpoint->prepareToSleep(), &event) != 0)
      failErrno("cannot watch several NICs (the limit on descriptors is `ulimit -n`)");
  }
}

// For each of our rails, by rank. A round carries one handle of each rank, so most jobs need only one.
std::vector<std::vector<ListenHandle>> Rails::gatherListenHandles(const Gather& gather) const {
  struct Offer {
    ListenHandle listenHandle;
    int32_t device = -1;
    uint32_t rails = 0;
  };
  std::vector found(rails_.size(), std::vector<ListenHandle>(config_.ranks));
  for (size_t round = 0, rounds = 1; round < rounds; ++round) {
    const std::vector<Offer> offers = gatherValues(
        gather, round < rails_.size() ? Offer{rails_[round].endpoint->listenHandle(), rails_[round].device,
                                              static_cast<uint32_t>(rails_.size())}
                                      : Offer{});
    for (int peer = 0; peer < config_.ranks; ++peer) {
      rounds = std::max<size_t>(rounds, offers[peer].rails);
      for (size_t rail = 0; rail < rails_.size(); ++rail) {
        if (rails_[rail].deviceOfPeer[peer] == offers[peer].device)
          found[rail][peer] = offers[peer].listenHandle;
      }
    }
  }
  return found;
}

// All at once, since two ranks need not have their endpoints in the same order.
void Rails::connect(const Gather& gather, const RmaEndpoint::CancelCheck& cancelCheck) {
  const std::vector<std::vector<ListenHandle>> listenHandles = gatherListenHandles(gather);
  std::mutex mutex;
  std::exception_ptr failure;
  const auto connectRail = [&](size_t rail) {
    try {
      rails_[rail].endpoint->connect(listenHandles[rail], [&](const std::string& doing) {
        const std::lock_guard lock(mutex);
        if (failure) fail(ncclRemoteError, "another rail failed");
        cancelCheck(doing);
      });
    } catch (...) {
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  };
  {
    std::vector<std::future<void>> threads;
    for (size_t rail = 1; rail < rails_.size(); ++rail)
      threads.push_back(std::async(std::launch::async, connectRail, rail));
    if (!rails_.empty()) connectRail(0);
  }
  if (failure) std::rethrow_exception(failure);
}

bool Rails::put(int peer, const Put& put) {
  Lanes& lanes = lanes_[peer];
  for (int tries = lanes.count; tries > 0; --tries) {
    RmaEndpoint& endpoint = *lanes.endpoints[lanes.next];
    if (++lanes.next == lanes.count) lanes.next = 0;
    if (endpoint.put(peer, put)) return true;
  }
  return false;
}

void Rails::sendControl(int peer, std::string_view message) {
  lanes_[peer].endpoints[0]->sendControl(peer, message);
}

bool Rails::progress(Handler& handler) {
  Merger merger(*this, handler);
  bool moved = false;
  for (const Rail& rail : rails_) moved |= rail.endpoint->progress(merger);
  return reportPartings(handler) || moved;
}

bool Rails::reportPartings(Handler& handler) {
  const auto due = std::ranges::find_if(partings_, [&](const auto& entry) {
    return entry.second.closedLanes == lanes_[entry.first].count || entry.second.deadline.expired();
  });
  if (due == partings_.end()) return false;
  const auto entry = partings_.extract(due);
  close(entry.key(), {});
  handler.onClosed(entry.key(), entry.mapped().closeMessage, entry.mapped().reason);
  return true;
}

// What was dropped with a lane does not count as gone until the handler knows.
bool Rails::drained() const {
  return partings_.empty() &&
         std::ranges::all_of(rails_, [](const Rail& rail) { return rail.endpoint->drained(); });
}

bool Rails::drainedFor(int peer) const {
  return std::ranges::all_of(lanes_[peer].all(),
                             [&](const RmaEndpoint* lane) { return lane->drainedFor(peer); });
}

// All rails are of one transport, and so count alike.
uint64_t Rails::mark() {
  uint64_t made = 0;
  for (const Rail& rail : rails_) made = rail.endpoint->mark();
  return made;
}

bool Rails::drainedUpTo(uint64_t mark) const {
  return partings_.empty() &&
         std::ranges::all_of(rails_, [&](const Rail& rail) { return rail.endpoint->drainedUpTo(mark); });
}

int Rails::prepareToSleep() {
  int descriptor = -1;
  for (const Rail& rail : rails_) descriptor = rail.endpoint->prepareToSleep();
  return events_ ? events_.get() : descriptor;
}

void Rails::close(int peer, std::string_view closeMessage) {
  partings_.erase(peer);
  for (RmaEndpoint* lane : lanes_[peer].all()) lane->close(peer, closeMessage);
}

bool Rails::closing() const {
  return std::ranges::any_of(rails_, [](const Rail& rail) { return rail.endpoint->closing(); });
}

uint64_t Rails::bytesSent() const {
  uint64_t bytes = 0;
  for (const Rail& rail : rails_) bytes += rail.endpoint->bytesSent();
  return bytes;
}

uint64_t Rails::messagesSent() const {
  uint64_t messages = 0;
  for (const Rail& rail : rails_) messages += rail.endpoint->messagesSent();
  return messages;
}

}  // namespace epccl::net
