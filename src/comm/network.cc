#include "comm/network.h"

#include "base/log.h"
#include "bootstrap/descriptor_limit.h"
#include "comm/by_rank.h"
#include "net/rail_trials.h"

namespace epccl::comm {
namespace {

constexpr int kOwnDescriptors = 8;  // for each NIC, beside a socket for each lane

void connectRails(bootstrap::Bootstrap& bootstrap, const net::Gather& gather, net::Rails& rails) {
  const Deadline deadline = bootstrap.deadline();
  try {
    rails.connect(gather, [&](const std::string& doing) { bootstrap.checkWhile(deadline, doing); });
  } catch (const Error& error) {
    bootstrap.quit(error.what());  // before the connections close, which would tell the peers less
    throw;
  }
}

// As if the engine waited for the peer.
void markStall(status::Status& status, int peer, double seconds) {
  if (seconds * 1e9 < Waits::kLeastNs) return;
  Waits::Marks& marks = status.block().waits.of(peer);
  std::atomic_ref(marks.awaited).store(1);
  if (seconds >= status.timeoutSeconds()) std::atomic_ref(marks.overdue).store(1);
}

}  // namespace

void ChannelMemory::vacate(Allocator& allocator) {
  rings.memory.dmaBuf.reset();
  if (rings.memory.block) allocator.vacate(*rings.memory.block);
  if (signals) allocator.vacate(*signals);
}

Network::Network(bootstrap::Bootstrap& bootstrap, const topology::Nodes& nodes, const WorkspaceMap& map,
                 uint32_t firstStep, const Topology& topology, ChannelMemory& memory, Engine& engine,
                 status::Status& status)
    : topology_(topology), memory_(memory) {
  const int rank = bootstrap.rank();
  const Roster& roster = bootstrap.roster();
  const ProxyMap layout{map};
  net::RmaConfig config{
      .rank = rank, .ranks = roster.size(), .targetOffset = layout.inbound(0), .evicts = map.masking != 0};
  for (int peer = 0; peer < roster.size(); ++peer) {
    if (nodes.topology.nodeOf(peer) != nodes.topology.nodeOf(rank)) config.peers.push_back(peer);
  }
  const int cores = topology::coresOfOwn(bootstrap, nodes);
  config.cores = net::coresForRma(cores, engine.cudaDevice() >= 0);
  const bool crowded = cores < 2;  // the caller's thread and the proxy
  const std::vector<std::string> gpus = bootstrap.gatherBytes(engine.pciBusId());
  topology::Nics nics;
  bootstrap.together([&] { nics = topology::Nics::choose(rank, nodes, gpus); });
  bootstrap::allowDescriptorsFor(
      map.ranks, static_cast<int>(nodes.machine.size() *
                                  (map.ranks * nics.own().size() + kOwnDescriptors * nics.devices().size())));

  const net::Gather gather = [&](std::string_view part) { return bootstrap.gatherBytes(part); };
  const std::span own =
      nics.own().first(config.peers.empty() ? 1 : nics.own().size());  // spares need a trial
  const auto railMap = net::agreeOnRails(nics.devices(), own, rank, config.peers, gather);
  nicNames_ = nics.names(railMap.nicsOf(rank));
  bootstrap.together([&] {
    if (memory.signals) {
      engine.allocator().refill(*memory.signals);
    } else {
      memory.signals = engine.allocator().allocateHostPages(layout.bytes());
    }
    config.memory.bytes = layout.ringBytes();
    rails_ = openLinkRings(memory.rings, nics, railMap, config, engine);
  });
  connectRails(bootstrap, gather, *rails_);
  if (!roster.isFull()) byRank_ = std::make_unique<ByRank>(rails_, roster);

  proxy_ = std::make_unique<proxy::Proxy>(
      proxy::Setup{roster.members[rank], &topology_, map, firstStep, memory.signals->data(),
                   engine.cudaDevice() < 0, crowded, [nics] { nics.bindThreadNear(); },
                   [&status](const Error& error) { status.end(error); },
                   [&status](int peer, double seconds) { markStall(status, peer, seconds); }},
      byRank_ ? *byRank_ : *rails_);
  logInfo("rank {}: on node {} of {}, {} connections by {} on {}, {} bytes of link rings in {} memory",
          roster.members[rank], nodes.topology.nodeOf(rank), nodes.topology.nodes(), config.peers.size(),
          nameOf(nics.nearest().transport), nicNames_, layout.ringBytes(),
          memory.rings.onGpu ? "GPU" : "host");
}

ProxyChannel Network::proxyChannel() const {
  return {&topology_, memory_.signals->data(), memory_.rings.memory.block->data(),
          [proxy = proxy_.get()] { proxy->wake(); }};
}

}  // namespace epccl::comm
