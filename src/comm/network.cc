#include "comm/network.h"

#include "base/log.h"
#include "bootstrap/descriptor_limit.h"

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

}  // namespace

Network::Network(bootstrap::Bootstrap& bootstrap, const topology::Nodes& nodes, const WorkspaceMap& map,
                 uint32_t firstStep, Engine& engine, status::Status& status)
    : topology_(nodes.topology) {
  const int rank = bootstrap.rank();
  const ProxyMap layout{map};
  net::RmaConfig config{.rank = rank, .ranks = map.ranks, .targetOffset = layout.inbound(0)};
  for (int peer = 0; peer < map.ranks; ++peer) {
    if (topology_.nodeOf(peer) != topology_.nodeOf(rank)) config.peers.push_back(peer);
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
  const auto railMap = net::RailMap::agree(nics.devices(), nics.own(), rank, config.peers, gather);
  nicNames_ = nics.names(railMap.nicsOf(rank));
  bootstrap.together([&] {
    signals_ = engine.allocator().allocateHost(layout.bytes());
    config.memory.bytes = layout.ringBytes();
    rings_ = openLinkRings(nics, railMap, config, engine);
  });
  connectRails(bootstrap, gather, *rings_.rails);

  proxy_ = std::make_unique<proxy::Proxy>(
      proxy::Setup{rank, &topology_, map, firstStep, signals_->data(), engine.cudaDevice() < 0, crowded,
                   [nics] { nics.bindThreadNear(); }, [&status](const Error& error) { status.end(error); },
                   [&status] { return status.timeoutSeconds(); }},
      *rings_.rails);
  logInfo("rank {}: on node {} of {}, {} connections by {} on {}, {} bytes of link rings in {} memory", rank,
          topology_.nodeOf(rank), topology_.nodes(), config.peers.size(), nameOf(nics.nearest().transport),
          nicNames_, layout.ringBytes(), ringsOnGpu() ? "GPU" : "host");
}

ProxyChannel Network::proxyChannel() const {
  return {&topology_, signals_->data(), rings_.memory.block->data(),
          [proxy = proxy_.get()] { proxy->wake(); }};
}

}  // namespace epccl::comm
