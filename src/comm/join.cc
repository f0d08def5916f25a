// How a Communicator is constructed: the ranks introduce themselves over the bootstrap, find their nodes, and
// make and share their resources.
#include <algorithm>

#include "base/log.h"
#include "bootstrap/descriptor_limit.h"
#include "bootstrap/root.h"
#include "bootstrap/unique_id.h"
#include "comm/communicator.h"
#include "comm/engines.h"
#include "comm/network.h"
#include "comm/peer_info.h"
#include "cpu/memory.h"
#include "health/socket_liveness.h"
#include "health/watchdog.h"
#include "nccl/borrowed.h"
#include "nccl/owned.h"
#include "net/tcp/device.h"

namespace epccl::comm {
namespace {

SocketAddress rootAddress(const InitArgs& args) {
  const SocketAddress loopback = SocketAddress::loopback();
  return args.id.address.host() == loopback.host() ? loopback : socketInterfaces().front().address;
}

bool decideReuse(std::span<const PeerInfo> peers, int rank) {
  std::vector<nccl::Ballot> ballots;
  for (const PeerInfo& peer : peers) ballots.push_back(peer.ballot);
  const nccl::Verdict verdict = nccl::countVotes(ballots);
  if (!verdict.reuse) logInfo("rank {}: not reusing the NCCL communicator ({})", rank, verdict.objections);
  return verdict.reuse;
}

WorkspaceMap agreeOnMap(bootstrap::Bootstrap& bootstrap, Engine& engine, std::span<const PeerInfo> peers,
                        const Topology& topology) {
  const Options& options = peers.front().options;
  // An inbox in host memory would be polled across PCIe.
  const bool pushes =
      engine.cudaDevice() >= 0 && topology.nodes() == 1 && engine.allocator().sharing() != Sharing::kHost;
  uint64_t ringBytes = options.ringBytes;
  if (ringBytes == 0) {  // different GPUs may suggest different sizes
    const uint64_t suggested = engine.defaultRingBytes(bootstrap.ranks(), fewestRanksOnDevice(peers));
    ringBytes = std::ranges::max(bootstrap.gather(suggested));
    if (pushes) ringBytes = std::min(ringBytes, mostRingBytesBesideInbox(bootstrap.ranks()));
  }
  const uint64_t linkRingBytes = options.linkRingBytes != 0
                                     ? options.linkRingBytes
                                     : defaultLinkRingBytes(topology, engine.cudaDevice() >= 0);
  return WorkspaceMap::make({bootstrap.ranks(), ringBytes, options.splitTokens, options.splitRowBytes,
                             topology.nodes() > 1 ? &topology : nullptr, linkRingBytes, options.masking,
                             pushes});
}

ShareableMemory makeWorkspace(Allocator& allocator, const WorkspaceMap& map, uint32_t firstStep) {
  ShareableMemory workspace = allocator.allocateShareable(map.bytes);
  std::vector<std::byte> image(map.scratchOffset);
  writeInitialImage(map, firstStep, image.data());
  allocator.copy(workspace.block->data(), image.data(), image.size());
  allocator.clear(workspace.block->data() + map.inbox.offset, map.inbox.bytes);
  return workspace;
}

// Each node's first rank makes it, in host memory whatever the engine.
std::unique_ptr<health::Liveness> shareLivenessTable(memory::HandleExchange& exchange,
                                                     const Topology& topology) {
  const bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  cpu::HostAllocator host;
  int first = 0;
  while (topology.nodeOf(first) != topology.nodeOf(bootstrap.rank())) ++first;
  ShareableMemory made = bootstrap.rank() == first
                             ? host.allocateShareable(health::LivenessTable::bytesFor(bootstrap.ranks()))
                             : ShareableMemory{};
  memory::Blocks blocks = memory::shareBlocks(exchange, topology, host, std::move(made));
  return std::make_unique<health::LivenessTable>(std::move(blocks[first]), bootstrap.rank());
}

std::unique_ptr<health::Liveness> connectLiveness(bootstrap::Bootstrap& bootstrap,
                                                  const topology::Nodes& nodes) {
  net::RmaConfig config{bootstrap.rank(), bootstrap.ranks()};
  for (int peer = 0; peer < config.ranks; ++peer) {
    if (peer != config.rank && nodes.topology.nodeOf(peer) == nodes.topology.nodeOf(config.rank))
      config.peers.push_back(peer);
  }
  bootstrap::allowDescriptorsFor(config.ranks, static_cast<int>(nodes.machine.size()) * config.ranks);
  std::unique_ptr<net::RmaEndpoint> endpoint = net::tcp::openDevices().front()->makeRmaEndpoint(config);
  const std::vector<ListenHandle> listenHandles = bootstrap.gather(endpoint->listenHandle());
  const Deadline deadline = bootstrap.deadline();
  endpoint->connect(listenHandles, [&](const std::string& doing) { bootstrap.checkWhile(deadline, doing); });
  return std::make_unique<health::SocketLiveness>(std::move(endpoint));
}

const char* nameOf(Sharing sharing) {
  return sharing == Sharing::kFabric ? " over multi-node NVLink"
         : sharing == Sharing::kHost ? " in host memory"
                                     : "";
}

}  // namespace

Communicator::Communicator(const InitArgs& args, const Options& options)
    : rank_(args.rank),
      ranks_(args.ranks),
      status_(args.rank, options.timeoutSeconds),
      registry_(args.rank),
      family_(args.family) {
  static std::once_flag logged;
  std::call_once(logged, logVersion);
  bootstrap::allowDescriptorsFor(ranks_);
  {
    bootstrap::Bootstrap bootstrap(args.id, rank_, ranks_, status_);
    try {
      const std::vector<PeerInfo> peers = introduce(bootstrap, args, options);
      memory::HandleExchange exchange = openHandleExchange(bootstrap, args.id);
      nodes_ = topology::findNodes(exchange, engine_->allocator(), topology::hostIdOf(rank_, ranks_),
                                   engine_->pciBusId());
      makeResources(exchange, peers);
    } catch (const std::exception& error) {
      bootstrap.quit(error.what());
      throw;
    }
  }
  bootstrap::retireUniqueId(args.id);
  logInfo("rank {} of {}: ready on {}, {} bytes of workspace{}, rings of {}{}", rank_, ranks_,
          isSynchronous() ? "the CPU" : fmt::format("GPU {}", engine_->cudaDevice()), map_.bytes,
          nameOf(engine_->allocator().sharing()), map_.ringBytes,
          reusesNccl() ? ", reusing the NCCL communicator" : "");
}

std::vector<PeerInfo> Communicator::introduce(bootstrap::Bootstrap& bootstrap, const InitArgs& args,
                                              Options options) {
  // Not before the root knows of this rank: starting CUDA takes seconds, and may be the end of the process.
  options.device = settleDevice(options.device);
  engine_ = makeEngine(options.device, args.cudaDevice);
  statusBlock_ = engine_->allocator().allocateHost(sizeof(StatusBlock));
  status_.attach(reinterpret_cast<StatusBlock*>(statusBlock_->data()));
  if (family_) family_->setDevice(rank_, engine_->cudaDevice());
  if (rank_ == 0) root_ = std::make_unique<bootstrap::BootstrapRoot>(rootAddress(args));

  // Half the time, so that a communicator which never becomes ready costs a vote and not a peer's time-out.
  const Deadline ballotDeadline = Deadline::after(options.timeoutSeconds / 2);
  std::vector<PeerInfo> peers = bootstrap.gather(
      PeerInfo{options, kLinkDelayNs, engine_->uuid(),
               nccl::fillBallot(args.ncclComm, options.reuseNccl, engine_->cudaDevice(), ballotDeadline),
               root_ ? root_->listenHandle() : ListenHandle{}});
  checkAgreement(peers);
  rootHandle_ = peers.front().root;
  if (decideReuse(peers, rank_)) borrowed_ = args.ncclComm;
  return peers;
}

memory::HandleExchange Communicator::openHandleExchange(bootstrap::Bootstrap& bootstrap,
                                                        const ListenHandle& id) const {
  bootstrap::IpcSocket socket;
  std::vector addresses =
      reusesNccl() ? nccl::gatherOverNccl(borrowed_, bootstrap, *engine_, id.token, socket.address())
                   : bootstrap.gather(socket.address());
  return {bootstrap, std::move(socket), std::move(addresses)};
}

void Communicator::makeResources(memory::HandleExchange& exchange, std::span<const PeerInfo> peers) {
  bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  Allocator& allocator = engine_->allocator();
  const Options& options = peers[rank_].options;

  map_ = agreeOnMap(bootstrap, *engine_, peers, topology());
  hostCounts_.emplace(allocator, map_.countsStride);
  workspaces_ =
      memory::shareBlocks(exchange, topology(), allocator, makeWorkspace(allocator, map_, options.firstStep));
  if (map_.spansNodes()) {
    network_ = std::make_unique<Network>(bootstrap, *nodes_, map_, options.firstStep, *engine_, status_);
  }

  for (const auto& block : workspaces_) workspaceAddresses_.push_back(block ? block->data() : nullptr);
  engine_->attach({rank_, map_, workspaceAddresses_, &status_.block(), ranksOnDevice(peers, rank_),
                   options.sms, network_ ? network_->proxyChannel() : ProxyChannel{}});
  auto liveness = allocator.sharing() == Sharing::kFabric ? connectLiveness(bootstrap, *nodes_)
                                                          : shareLivenessTable(exchange, topology());
  watchdog_ =
      std::make_unique<health::Watchdog>(std::move(liveness), rank_, *engine_, map_, workspaceAddresses_,
                                         status_, network_ ? &network_->proxy() : nullptr);
  bootstrap.barrier();
  watchdog_->start();
}

}  // namespace epccl::comm
