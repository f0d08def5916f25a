#include "comm/network.h"

#include "base/log.h"
#include "bootstrap/descriptor_limit.h"

namespace epccl::comm {
namespace {

constexpr int kOwnDescriptors = 8;  // beside a socket for each peer

void connectEndpoint(bootstrap::Bootstrap& bootstrap, net::RmaEndpoint& endpoint) {
  const std::vector<ListenHandle> listenHandles = bootstrap.gather(endpoint.listenHandle());
  const Deadline deadline = bootstrap.deadline();
  try {
    endpoint.connect(listenHandles, [&](const std::string& doing) { bootstrap.checkWhile(deadline, doing); });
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
  bootstrap::allowDescriptorsFor(map.ranks,
                                 static_cast<int>(nodes.machine.size()) * (map.ranks + kOwnDescriptors));

  const int cores = topology::coresOfOwn(bootstrap, nodes);
  config.cores = net::coresForRma(cores, engine.cudaDevice() >= 0);
  const bool crowded = cores < 2;  // the caller's thread and the proxy
  const std::vector<std::string> gpus = bootstrap.gatherBytes(engine.pciBusId());
  topology::Nic nic;
  bootstrap.together([&] {
    nic = topology::Nic::choose(rank, nodes, gpus);
    signals_ = engine.allocator().allocateHost(layout.bytes());
    config.memory.bytes = layout.ringBytes();
    rings_ = openLinkRings(nic, config, engine.allocator());
  });

  connectEndpoint(bootstrap, *rings_.endpoint);

  proxy_ = std::make_unique<proxy::Proxy>(
      proxy::Setup{rank, &topology_, map, firstStep, signals_->data(), engine.cudaDevice() < 0, crowded,
                   [nic] { nic.bindThreadNear(); }, [&status](const Error& error) { status.end(error); }},
      *rings_.endpoint);
  logInfo("rank {}: on node {} of {}, {} connections by {} on {}, {} bytes of link rings in {} memory", rank,
          topology_.nodeOf(rank), topology_.nodes(), config.peers.size(),
          nameOf(endpoint().deviceInfo().transport), endpoint().deviceInfo().name, layout.ringBytes(),
          ringsOnGpu() ? "GPU" : "host");
}

ProxyChannel Network::proxyChannel() const {
  return {&topology_, signals_->data(), rings_.memory.block->data(),
          [proxy = proxy_.get()] { proxy->wake(); }};
}

}  // namespace epccl::comm
