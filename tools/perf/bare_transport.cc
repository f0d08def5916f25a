#include "perf/bare_transport.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "net/rail_trials.h"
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
  const net::Devices devices = net::openDevices();
  std::vector<size_t> own;
  for (const std::string_view name : split(rank.info().nic, ',')) {
    own.push_back(std::ranges::find(devices, name, [](const auto& device) { return device->info().name; }) -
                  devices.begin());
    if (own.back() == devices.size()) fail(ncclSystemError, "{} is no longer usable", name);
  }
  const net::Gather gather = [&](std::string_view part) {
    std::array<char, net::kLargestPart> padded{};
    part.copy(padded.data(), padded.size());
    std::vector<std::string> parts;
    for (const auto& theirs : rank.gather(padded)) parts.emplace_back(theirs.data(), part.size());
    return parts;
  };
  rails_ = std::make_unique<net::Rails>(
      devices, net::agreeOnRails(devices, own, rank.index(), config.peers, gather), config);
  rails_->connect(gather, [deadline = Deadline::after(options.patienceSeconds())](const std::string& doing) {
    deadline.check(doing);
  });
  rank.barrier();
}

// As in a call, each rank ends only once it has all that is meant for it, and all that it sends has left.
void BareTransport::exchange(const Traffic& traffic) {
  struct Counter final : net::Rma::Handler {
    explicit Counter(std::vector<int64_t>& counts) : heard(counts) {}
    void onPut(int peer, uint32_t bytes) override { heard[peer] += bytes; }
    void onControl(int /*peer*/, std::string_view /*message*/) override {}
    void onClosed(int peer, const std::optional<std::string>& /*closeMessage*/,
                  const std::string& reason) override {
      fail(ncclRemoteError, "the bare connection to rank {} ended: {}", peer, reason);
    }
    std::vector<int64_t>& heard;
  } counter(heard_);

  const Deadline deadline = Deadline::after(options_.patienceSeconds());
  const auto advance = [&] {
    if (rails_->progress(counter)) return;
    deadline.check("timing the bare transport");
    std::this_thread::yield();
  };
  size_t place = 0;
  for (const int peer : rails_->peers()) {
    for (int64_t left = traffic.to[peer]; left > 0;
         left -= kPutBytes, place = (place + kPutBytes) % kRingBytes) {
      const auto bytes = static_cast<uint32_t>(std::min(left, kPutBytes));
      while (!rails_->put(peer, {place, kRingBytes + place, bytes, bytes})) advance();
    }
  }
  const auto isMissing = [&](int peer) { return heard_[peer] < traffic.from[peer]; };
  while (!rails_->drained() || std::ranges::any_of(rails_->peers(), isMissing)) advance();
  for (const int peer : rails_->peers()) heard_[peer] -= traffic.from[peer];
}

double BareTransport::time(const Traffic& traffic) {
  const auto repeat = [&](int times) {
    for (int i = 0; i < times; ++i) exchange(traffic);
  };
  rank_.barrier();
  repeat(std::max(options_.warmups, 1));
  const double mine = hostTime([&] { repeat(options_.iterations); });
  return std::ranges::max(rank_.gather(mine)) / options_.iterations;
}

}  // namespace epccl::perf
