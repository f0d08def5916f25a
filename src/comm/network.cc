#include "comm/network.h"

#include <algorithm>

#include "base/log.h"
#include "base/settings.h"
#include "bootstrap/client.h"
#include "bootstrap/descriptor_limit.h"
#include "net/devices.h"
#include "net/gdr_self_test.h"
#include "net/interface/sysfs.h"
#include "topology/machine.h"

namespace epccl::comm {
namespace {

constexpr int kOwnDescriptors = 8;  // beside a socket for each peer

struct Nic {
  std::shared_ptr<net::Device> device;
  std::optional<topology::Machine> machine;  // only where it matters
  topology::Distance distance = topology::Distance::kUnknown;
};

std::string busIdOf(const net::Device& device) { return std::string(net::busIdOf(device.info().pciPath)); }

// All ranks of a machine work out the same pairing. Where it holds several nodes, the ranks of a rail come
// one after another, so that ties give them different NICs.
Nic chooseNic(int rank, const topology::Nodes& nodes, const std::vector<std::string>& gpuOfRank) {
  const net::Devices devices = net::openDevices();
  if (devices.size() == 1 && gpuOfRank[rank].empty()) return {devices.front()};
  std::vector<int> order = nodes.machine;
  std::ranges::stable_sort(order, {},
                           [&](int peer) { return nodes.topology.memberIndex(peer, NetPath::kRelay); });
  std::vector<std::string> gpus;
  std::vector<std::string> nics;
  for (const int peer : order) gpus.push_back(gpuOfRank[peer]);
  for (const auto& device : devices) nics.push_back(busIdOf(*device));
  const topology::Machine machine = topology::Machine::discover();
  const topology::Pairing pairing = machine.pair(gpus, nics)[std::ranges::find(order, rank) - order.begin()];
  logInfo("rank {}: chose {} of {} NICs ({})", rank, devices[pairing.nic]->info().name, devices.size(),
          nameOf(pairing.distance));
  return {devices[pairing.nic], machine, pairing.distance};
}

bool mayReachGpu(const Nic& nic) {
  const std::string wanted = settings::choice("EPCCL_GPUDIRECT");
  const net::DeviceInfo& info = nic.device->info();
  return (info.gpuByPeerMemory || info.gpuByDmaBuf) &&
         (wanted == "on" || (wanted == "auto" && nic.distance != topology::Distance::kMachine));
}

// A launcher may have given each rank its own cores, or all the same.
int coresOfOwn(const topology::Nodes& nodes, bootstrap::Bootstrap& bootstrap) {
  const std::vector<int> cpus = topology::allowedCpus();
  const std::vector<int> firstCpus = bootstrap.gather(cpus.front());
  return static_cast<int>(std::ssize(cpus) / std::ranges::count(nodes.machine, cpus.front(),
                                                                [&](int peer) { return firstCpus[peer]; }));
}

}  // namespace

// A GPU answers the proxy through PCIe, later than a core does, so it needs more in flight. A core does
// better with rings that stay in its cache.
uint64_t defaultLinkRingBytes(const Topology& topology, bool onGpu) {
  constexpr uint64_t kLinkBytes = 4 << 20;
  constexpr int kMostLinks = 4;  // more share them
  return kLinkBytes * (onGpu ? std::min(topology.shares(NetPath::kRelay), kMostLinks) : 1);
}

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

  const int cores = coresOfOwn(nodes, bootstrap);
  config.cores = net::coresForRma(cores, engine.cudaDevice() >= 0);
  const bool crowded = cores < 2;  // the caller's thread and the proxy
  const std::vector<std::string> gpus = bootstrap.gatherBytes(engine.pciBusId());
  Nic nic;
  bootstrap.together([&] {
    nic = chooseNic(rank, nodes, gpus);
    signals_ = engine.allocator().allocateHost(layout.bytes());
    config.memory.bytes = layout.ringBytes();
    if (mayReachGpu(nic) && tryRingsOnGpu(*nic.device, config, engine.allocator())) return;
    rings_ = engine.allocator().allocateHost(config.memory.bytes);
    config.memory.data = rings_->data();
    endpoint_ = nic.device->makeRmaEndpoint(config);
  });

  const std::vector<ListenHandle> listenHandles = bootstrap.gather(endpoint_->listenHandle());
  const Deadline deadline = bootstrap.deadline();
  try {
    endpoint_->connect(listenHandles,
                       [&](const std::string& doing) { bootstrap.checkWhile(deadline, doing); });
  } catch (const Error& error) {
    bootstrap.quit(error.what());  // before the connections close, which would tell the peers less
    throw;
  }

  const auto bindNearNic = [nic] {
    if (nic.machine) nic.machine->bindThreadNear(busIdOf(*nic.device));
  };
  proxy_ = std::make_unique<proxy::Proxy>(
      proxy::Setup{rank, &topology_, map, firstStep, signals_->data(), engine.cudaDevice() < 0, crowded,
                   bindNearNic, [&status](const Error& error) { status.end(error); }},
      *endpoint_);
  logInfo("rank {}: on node {} of {}, {} connections by {} on {}, {} bytes of link rings in {} memory", rank,
          topology_.nodeOf(rank), topology_.nodes(), config.peers.size(),
          nameOf(endpoint_->deviceInfo().transport), endpoint_->deviceInfo().name, layout.ringBytes(),
          ringsOnGpu() ? "GPU" : "host");
}

bool Network::tryRingsOnGpu(net::Device& device, net::RmaConfig config, Allocator& allocator) try {
  NicMemory memory = allocator.allocateForNic(config.memory.bytes);
  if (!memory.block) return false;
  config.memory = {memory.block->data(), config.memory.bytes, true, memory.dmaBuf.get()};
  config.flushes = memory.needsFlush;
  std::unique_ptr<net::RmaEndpoint> endpoint =
      device.makeRmaEndpoint(config);  // first, so that the self-test shares its registration
  net::gdrSelfTest(device, config.memory, std::bind_front(&Allocator::copy, &allocator));
  rings_ = std::move(memory.block);
  ringsDmaBuf_ = std::move(memory.dmaBuf);
  endpoint_ = std::move(endpoint);
  return true;
} catch (const Error& error) {
  logWarn(
      "rank {}: rows will pass through host memory, because GPUDirect RDMA does not work "
      "(EPCCL_GPUDIRECT=off skips the test): {}",
      config.rank, error.what());
  return false;
}

ProxyChannel Network::proxyChannel() const {
  return {&topology_, signals_->data(), rings_->data(), [proxy = proxy_.get()] { proxy->wake(); }};
}

}  // namespace epccl::comm
