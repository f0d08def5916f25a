#include "comm/fixtures.h"

#include <cstring>

#include "base/rank_list.h"
#include "bootstrap/descriptor_limit.h"
#include "comm/by_rank.h"
#include "cpu/memory.h"
#include "health/rank_state.h"
#include "health/socket_liveness.h"
#include "net/tcp/device.h"
#include "topology/nvlink.h"

namespace epccl::comm {
namespace {

// Each node's first rank makes it, in host memory whatever the engine.
std::unique_ptr<health::Liveness> shareLivenessTable(memory::HandleExchange& exchange,
                                                     const Topology& topology) {
  const bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  const Roster& roster = bootstrap.roster();
  cpu::HostAllocator host;
  int first = 0;
  while (topology.nodeOf(first) != topology.nodeOf(bootstrap.rank())) ++first;
  ShareableMemory made = bootstrap.rank() == first
                             ? host.allocateShareable(health::LivenessTable::bytesFor(roster.ranks))
                             : ShareableMemory{};
  memory::Blocks blocks = memory::shareBlocks(exchange, topology, host, std::move(made));
  return std::make_unique<health::LivenessTable>(std::move(blocks[roster.members[first]]),
                                                 roster.members[bootstrap.rank()]);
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
  return std::make_unique<health::SocketLiveness>(
      std::make_unique<ByRank>(std::move(endpoint), bootstrap.roster()));
}

}  // namespace

Topology Fixtures::topologyOf(const Roster& roster, const Topology& ofPlaces, bool spansNodes) {
  std::vector<int> nodeOfRank;
  for (int rank = 0, further = ofPlaces.nodes(); rank < roster.ranks; ++rank)
    nodeOfRank.push_back(roster.has(rank) ? ofPlaces.nodeOf(roster.placeOf(rank))
                         : spansNodes     ? further++
                                          : 0);
  return Topology(std::move(nodeOfRank));
}

void Fixtures::reserve() {
  Allocator& allocator = engine_.allocator();
  if (reserved_ == allocator.sharing()) return;
  allocator.refill(*workspace_);
  reserved_ = allocator.sharing();
  markFailed();
}

// A graph that is launched nevertheless finds that its rank has failed, and touches no more than the signals.
void Fixtures::markFailed() {
  const RankState failed{.failed = 1};
  engine_.allocator().copy(workspace_->data(), &failed, sizeof failed);
}

void Fixtures::connect(memory::HandleExchange& exchange, const topology::Nodes& nodes, uint32_t firstStep,
                       int ranksOnDevice) {
  bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  const Roster& roster = bootstrap.roster();
  Allocator& allocator = engine_.allocator();
  if (!map_.spansNodes() && nodes.topology.nodes() > 1) {
    fail(ncclInvalidUsage,
         "{} cannot all share memory, but the communicator was created on one node, without "
         "config->growsAcrossNodes",
         listRanks(roster.members));
  }
  topology_ = topologyOf(roster, nodes.topology, map_.spansNodes());

  isVacant_ = false;
  std::vector<std::byte> image(map_.scratchOffset);
  {
    const ShareableHandle handle = makeWorkspace(roster, firstStep, image);
    peers_ = memory::mapBlocks(exchange, nodes.topology, allocator, &handle);
  }
  workspaces_.clear();
  for (const auto& block : peers_) workspaces_.push_back(block ? block->data() : nullptr);
  workspaces_[rank_] = workspace_->data();
  if (map_.spansNodes()) {
    network_ =
        std::make_unique<Network>(bootstrap, nodes, map_, firstStep, *topology_, channel_, engine_, status_);
    if (nicNames_.empty()) nicNames_ = network_->nicNames();
  }

  // Ranks that share a GPU divide it, whatever its links.
  const bool hasOwnGpu = engine_.cudaDevice() >= 0 && ranksOnDevice == 1 && map_.ranks > 1;
  engine_.attach({rank_, map_, withSinks(roster, image), &status_.block(), ranksOnDevice, sms_,
                  network_ ? network_->proxyChannel() : ProxyChannel{},
                  hasOwnGpu ? topology::nvlinkRateOf(engine_.pciBusId()) : std::nullopt});
  auto liveness = allocator.sharing() == Sharing::kFabric ? connectLiveness(bootstrap, nodes)
                                                          : shareLivenessTable(exchange, nodes.topology);
  status_.rejectedCalls().restart();
  gossip_.forgetLosses();
  const std::lock_guard lock(mutex_);
  watchdog_ = std::make_unique<health::Watchdog>(std::move(liveness), rank_, health::setOf(roster.members),
                                                 engine_, map_, workspaces_, status_, gossip_,
                                                 network_ ? &network_->proxy() : nullptr);
}

ShareableHandle Fixtures::makeWorkspace(const Roster& roster, uint32_t firstStep,
                                        std::vector<std::byte>& image) {
  Allocator& allocator = engine_.allocator();
  ShareableHandle handle;
  if (workspace_) {
    reserve();
    reserved_.reset();
    handle = allocator.shareAgain(*workspace_);
  } else {
    ShareableMemory made = allocator.allocateShareable(map_.bytes);
    workspace_ = std::move(made.block);
    handle = std::move(made.handle);
  }
  writeInitialImage(map_, firstStep, image.data());
  const auto put = [&](size_t offset, auto value) { std::memcpy(&image[offset], &value, sizeof value); };
  put(offsetof(RankState, peerRows), lastState_.peerRows);
  put(offsetof(RankState, netRows), lastState_.netRows);
  for (int peer = 0; peer < map_.ranks; ++peer) {
    if (!roster.has(peer)) put(map_.maskOffset + peer * sizeof(Mask), kMaskEvicted);
  }
  allocator.copy(workspace_->data(), image.data(), image.size());
  allocator.clear(workspace_->data() + map_.inbox.offset, map_.inbox.bytes);
  return handle;
}

// An engine writes to a masked rank of its node as to any other, and reads some of those signals back. So
// each absent rank needs signals of its own, but the rest of their workspaces may overlap.
std::vector<std::byte*> Fixtures::withSinks(const Roster& roster, std::span<const std::byte> image) {
  std::vector<std::byte*> all = workspaces_;
  if (map_.spansNodes()) return all;
  const uint64_t mostInOne = map_.relayRingsOffset / image.size();  // their signals lie before any inbox
  uint64_t absent = map_.ranks - roster.size();
  uint64_t room = 0;
  for (int peer = 0; peer < map_.ranks; ++peer) {
    if (roster.has(peer)) continue;
    if (room == 0) {
      room = std::min(absent, mostInOne);
      sinks_.push_back(engine_.allocator().allocate(map_.bytes + (room - 1) * image.size()));
    }
    --absent;
    all[peer] = sinks_.back()->data() + --room * image.size();
    engine_.allocator().copy(all[peer], image.data(), image.size());
  }
  return all;
}

void Fixtures::disconnect() {
  if (isVacant_) return;
  {
    const std::lock_guard lock(mutex_);
    if (watchdog_) {
      lastState_ = health::readRankState(engine_, workspace_->data());
      watchdog_->retire();
    }
    watchdog_.reset();
    if (network_) {
      earlierWireBytes_ += network_->rails().bytesSent();
      earlierWireMessages_ += network_->rails().messagesSent();
    }
  }
  network_.reset();
  peers_.clear();
  sinks_.clear();
  Allocator& allocator = engine_.allocator();
  channel_.vacate(allocator);
  if (!workspace_) return;
  reserved_.reset();
  allocator.vacate(*workspace_, map_.zerosOffset);
  markFailed();
  isVacant_ = true;
}

bool Fixtures::wasLaunchedOnSince() const {
  return health::readRankState(engine_, workspace_->data()).started != 0;
}

RankState Fixtures::state() const {
  return watchdog_ ? health::readRankState(engine_, workspace_->data()) : lastState_;
}

epcclLinkRings_t Fixtures::linkRings() const {
  if (!map_.spansNodes()) return epcclLinkRingsNone;
  return channel_.rings.onGpu ? epcclLinkRingsGpu : epcclLinkRingsHost;
}

epcclCommStats_t Fixtures::stats() const {
  const std::shared_lock lock(mutex_);
  const RankState counted = state();
  const net::Rails* rails = watchdog_ && network_ ? &network_->rails() : nullptr;
  return {.peerRows = counted.peerRows,
          .netRows = counted.netRows,
          .wireBytes = earlierWireBytes_ + (rails != nullptr ? rails->bytesSent() : 0),
          .wireMessages = earlierWireMessages_ + (rails != nullptr ? rails->messagesSent() : 0),
          .kernel = engine_.latestKernel()};
}

void Fixtures::abort(const Error& reason) {
  const std::shared_lock lock(mutex_);
  watchdog_ ? watchdog_->abort(reason) : status_.end(reason);
}

}  // namespace epccl::comm
