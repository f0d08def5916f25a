#include "perf/bare_transport.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "net/devices.h"
#include "topology/machine.h"

namespace epccl::perf {
namespace {

constexpr int64_t kPutBytes = 512 << 10;
constexpr int64_t kRingBytes = 8 * kPutBytes;  // in each direction

}  // namespace

BareTransport::BareTransport(Rank& rank, const Options& options)
    : rank_(rank), options_(options), memory_(2 * kRingBytes, std::byte{1}), heard_(rank.count()) {
  net::RmaConfig config{rank.index(), rank.count(), {}, {memory_.data(), memory_.size()}, kRingBytes};
  for (int peer = 0; peer < rank.count(); ++peer) {
    if (rank.nodes().apart(rank.index(), peer)) config.peers.push_back(peer);
  }
  const std::vector<int> cpus = topology::allowedCpus();
  const size_t place = std::hash<std::string>()(hostName() + std::to_string(cpus.front()));
  const auto cores = static_cast<int>(std::ssize(cpus) / std::ranges::count(rank.gather(place), place));
  config.cores = net::coresForRma(cores, rank.onGpu());
  for (const auto& device : net::openDevices()) {
    if (device->info().name == rank.info().nic) endpoint_ = device->makeRmaEndpoint(config);
  }
  if (!endpoint_) fail(ncclSystemError, "{} is no longer usable", rank.info().nic);
  endpoint_->connect(rank.gather(endpoint_->listenHandle()),
                     [deadline = Deadline::after(options.patienceSeconds())](const std::string& doing) {
                       deadline.check(doing);
                     });
  rank.barrier();
}

// As in a call, each rank ends only once it has all that is meant for it, and all that it sends has left.
void BareTransport::exchange(std::span<const int64_t> bytesToPeer, std::span<const int> sources) {
  struct Counter final : net::RmaEndpoint::Handler {
    explicit Counter(std::vector<int64_t>& counts) : heard(counts) {}
    void onControl(int peer, std::string_view /*message*/) override { ++heard[peer]; }
    void onClosed(int peer, const std::optional<std::string>& /*closeMessage*/,
                  const std::string& reason) override {
      fail(ncclRemoteError, "the bare connection to rank {} ended: {}", peer, reason);
    }
    std::vector<int64_t>& heard;
  } counter(heard_);

  int64_t place = 0;
  for (const int peer : endpoint_->config().peers) {
    for (int64_t left = bytesToPeer[peer]; left > 0;
         left -= kPutBytes, place = (place + kPutBytes) % kRingBytes) {
      endpoint_->put(peer, place, kRingBytes + place, std::min(left, kPutBytes));
    }
    if (bytesToPeer[peer] > 0) endpoint_->sendControl(peer, {});
  }
  const Deadline deadline = Deadline::after(options_.patienceSeconds());
  while (!endpoint_->drained() || std::ranges::any_of(sources, [&](int peer) { return heard_[peer] == 0; })) {
    if (endpoint_->progress(counter)) continue;
    deadline.check("timing the bare transport");
    std::this_thread::yield();
  }
  for (const int peer : sources) --heard_[peer];
}

double BareTransport::time(const Traffic& traffic) {
  std::vector<int> sources;
  for (const int peer : endpoint_->config().peers) {
    if (traffic.from[peer] > 0) sources.push_back(peer);
  }
  const auto repeat = [&](int times) {
    for (int i = 0; i < times; ++i) exchange(traffic.to, sources);
  };
  rank_.barrier();
  repeat(std::max(options_.warmups, 1));
  const double mine = hostTime([&] { repeat(options_.iterations); });
  return std::ranges::max(rank_.gather(mine)) / options_.iterations;
}

}  // namespace epccl::perf
