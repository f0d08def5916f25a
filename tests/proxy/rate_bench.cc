// How many rows a second one proxy thread can post and take in, for a rank of 256 in decode. The NIC costs
// nothing, and the engine's part is not timed. Every row is a put of its own, which is the worst case.
#include <fmt/core.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>

#include "bootstrap/descriptor_limit.h"
#include "net/fake_verbs.h"
#include "net/rails.h"
#include "net/verbs/device.h"
#include "proxy/progress.h"

namespace epccl::proxy {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRanks = 256;
constexpr int kNodeRanks = 8;
constexpr uint32_t kRowsALink = 4;  // of 128 tokens with 8 slots each
constexpr RingShape kShape{NetPath::kDirect, 0, 7552, kRowsALink};
constexpr uint32_t kSteps = 2000;

std::vector<uint64_t> finished;  // requests that asked for a completion

void makeFree(ibv_context& context) {
  context.ops.post_send = [](ibv_qp*, ibv_send_wr* work, ibv_send_wr**) {
    for (; work != nullptr; work = work->next) {
      if ((work->send_flags & IBV_SEND_SIGNALED) != 0) finished.push_back(work->wr_id);
    }
    return 0;
  };
  context.ops.poll_cq = [](ibv_cq*, int most, ibv_wc* found) {
    int count = 0;
    for (; count < most && !finished.empty(); finished.pop_back())
      found[count++] = {.wr_id = finished.back()};
    return count;
  };
}

struct Deaf final : net::Rma::Handler {
  void onPut(int /*peer*/, uint32_t /*tag*/) override { std::abort(); }
  void onControl(int /*peer*/, std::string_view /*message*/) override { std::abort(); }
  void onClosed(int /*peer*/, const std::optional<std::string>& /*message*/,
                const std::string& /*reason*/) override {
    std::abort();
  }
};

// The peers' endpoints only have to exist.
std::vector<std::unique_ptr<net::RmaEndpoint>> connectPeers(net::Rails& rails, net::Device& device) {
  std::vector<std::unique_ptr<net::RmaEndpoint>> peers;
  std::vector<ListenHandle> listenHandles(kRanks);
  net::RmaConfig config = rails.config();
  config.peers = {0};
  for (const int peer : rails.peers()) {
    config.rank = peer;
    listenHandles[peer] = peers.emplace_back(device.makeRmaEndpoint(config))->listenHandle();
  }
  const auto patiently = [](const std::string& /*doing*/) {};
  std::vector<std::future<void>> threads;
  for (const auto& peer : peers)
    threads.push_back(std::async(std::launch::async, [&] { peer->connect({}, patiently); }));
  rails.connect(
      [&](std::string_view ours) {  // each offer begins with its listen handle
        std::vector parts(kRanks, std::string(ours));
        for (const int peer : rails.peers())
          std::memcpy(parts[peer].data(), &listenHandles[peer], sizeof(ListenHandle));
        return parts;
      },
      patiently);
  for (auto& thread : threads) thread.get();
  return peers;
}

void measure() {
  std::vector<int> nodes;
  for (int rank = 0; rank < kRanks; ++rank) nodes.push_back(rank / kNodeRanks);
  const Topology topology(nodes);
  const ProxyMap layout{
      WorkspaceMap::make({.ranks = kRanks, .topology = &topology, .linkRingBytes = 16 << 20})};
  const auto rings = std::make_unique_for_overwrite<std::byte[]>(layout.ringBytes());
  net::RmaConfig config{0, kRanks, {}, {rings.get(), layout.ringBytes()}, layout.inbound(0)};
  for (int peer = kNodeRanks; peer < kRanks; ++peer) config.peers.push_back(peer);

  fake_verbs::install(fake_verbs::Fabric::of(1));
  const net::Devices devices = net::openDevices();
  net::Rails rails(devices, net::RailMap(std::vector(kRanks, net::RailMap::Nics{1, 1}), true), config);
  const auto peers = connectPeers(rails, *devices[0]);
  makeFree(*static_cast<net::verbs::VerbsDevice&>(*devices[0]).port().adapter->context());

  std::vector<std::byte> memory(layout.bytes());
  ProxyProgress progress(0, topology, layout.map, memory.data(), 1, rails);
  const ProxySignals engine(layout, memory.data(), 1);
  Clock::duration starting{};
  Clock::duration posting{};
  Clock::duration taking{};
  const auto work = [&](Clock::duration& total) {
    Deaf deaf;
    const Clock::time_point began = Clock::now();
    progress.collect();
    while (!rails.drained()) rails.progress(deaf);
    total += Clock::now() - began;
  };
  const std::string box((kHeaderFields + 1) * sizeof(uint32_t), '\0');
  for (uint32_t step = 1; step <= kSteps; ++step) {
    const std::array<uint32_t, kCallWords> words{kShape.recordBytes, kShape.depth,
                                                 static_cast<uint32_t>(kShape.path), 1, 0};
    for (int word = 0; word < kCallWords; ++word) engine.post(layout.call(step, word), step, words[word]);
    for (const int peer : config.peers) {
      for (int field = 0; field < kHeaderFields; ++field)
        engine.post(layout.map.header(step, peer, field), step, 0);
      engine.post(layout.map.count(step, peer, 0), step, kRowsALink);
      engine.post(layout.map.header(step, peer, kLinkItems), step, kRowsALink);
      engine.post(layout.map.header(step, peer, kLinkLastBytes), step, kShape.recordBytes);
    }
    work(starting);
    for (uint32_t row = 0; row < kRowsALink; ++row) {
      for (const int peer : config.peers)
        engine.post(layout.map.ready(step, peer, row), step, readyValue(row, row));
      work(posting);
    }
    const Clock::time_point began = Clock::now();
    for (const int peer : config.peers) {
      progress.deliver(peer, {ControlMessage::kStart, step, 0, {kShape, kRowsALink, 1, 1}, box});
      for (uint32_t row = 0; row < kRowsALink; ++row) progress.deliverRun(peer, RunTag::of(step, row, 1));
    }
    if (!progress.finishSteps()) std::abort();
    taking += Clock::now() - began;
  }

  const size_t rows = kSteps * kRowsALink * config.peers.size();
  if (rails.messagesSent() != rows + kSteps * config.peers.size()) std::abort();
  const auto report = [&](const char* what, Clock::duration time) {
    fmt::print("{}: {:.1f} million rows a second\n", what,
               static_cast<double>(rows) / std::chrono::duration<double, std::micro>(time).count());
  };
  report("posting rows", posting);
  report("posting rows and step starts", starting + posting);
  report("the same, and accounting for as many that arrive", starting + posting + taking);
}

}  // namespace
}  // namespace epccl::proxy

int main() {
  setenv("EPCCL_SOCKET_IFNAME", "lo", 1);
  setenv("EPCCL_TRANSPORT", "verbs", 1);
  epccl::bootstrap::allowDescriptorsFor(epccl::proxy::kRanks, 8 * epccl::proxy::kRanks);
  epccl::proxy::measure();
}
