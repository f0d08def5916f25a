#include "comm/communicator.h"

#include <algorithm>

#include "base/log.h"
#include "bootstrap/client.h"
#include "bootstrap/descriptor_limit.h"
#include "bootstrap/root.h"
#include "bootstrap/unique_id.h"
#include "comm/engines.h"
#include "comm/network.h"
#include "comm/peer_info.h"
#include "cpu/memory.h"
#include "health/rank_state.h"
#include "health/watchdog.h"
#include "nccl/borrowed.h"
#include "nccl/owned.h"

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

WorkspaceMap agreeOnMap(bootstrap::Bootstrap& bootstrap, const Engine& engine,
                        std::span<const PeerInfo> peers, const Topology& topology) {
  const Options& options = peers.front().options;
  uint64_t ringBytes = options.ringBytes;
  if (ringBytes == 0) {  // different GPUs may suggest different sizes
    const uint64_t suggested = engine.defaultRingBytes(bootstrap.ranks(), fewestRanksOnDevice(peers));
    ringBytes = std::ranges::max(bootstrap.gather(suggested));
  }
  const uint64_t linkRingBytes = options.linkRingBytes != 0
                                     ? options.linkRingBytes
                                     : defaultLinkRingBytes(topology, engine.cudaDevice() >= 0);
  return WorkspaceMap::make({bootstrap.ranks(), ringBytes, options.splitTokens, options.splitRowBytes,
                             topology.nodes() > 1 ? &topology : nullptr, linkRingBytes, options.masking});
}

ShareableMemory makeWorkspace(Allocator& allocator, const WorkspaceMap& map, uint32_t firstStep) {
  ShareableMemory workspace = allocator.allocateShareable(map.bytes);
  std::vector<std::byte> image(map.scratchOffset);
  writeInitialImage(map, firstStep, image.data());
  allocator.copy(workspace.block->data(), image.data(), image.size());
  return workspace;
}

// Each node's first rank makes it, in host memory whatever the engine.
std::unique_ptr<Memory> shareLivenessTable(memory::HandleExchange& exchange, const Topology& topology) {
  const bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  cpu::HostAllocator host;
  int first = 0;
  while (topology.nodeOf(first) != topology.nodeOf(bootstrap.rank())) ++first;
  ShareableMemory made = bootstrap.rank() == first
                             ? host.allocateShareable(health::LivenessTable::bytesFor(bootstrap.ranks()))
                             : ShareableMemory{};
  return std::move(memory::shareBlocks(exchange, topology, host, std::move(made))[first]);
}

}  // namespace

Communicator::Communicator(const InitArgs& args, const Options& options)
    : rank_(args.rank),
      ranks_(args.ranks),
      status_(args.rank, options.timeoutSeconds),
      registry_(args.rank),
      family_(args.family) {
  static std::once_flag introduced;
  std::call_once(introduced, logVersion);
  bootstrap::allowDescriptorsFor(ranks_);
  {
    bootstrap::Bootstrap bootstrap(args.id, rank_, ranks_, status_);
    try {
      join(args, options, bootstrap);
    } catch (const std::exception& error) {
      bootstrap.quit(error.what());
      throw;
    }
  }
  bootstrap::retireUniqueId(args.id);
  logInfo("rank {} of {}: ready on {}, {} bytes of workspace, rings of {}{}", rank_, ranks_,
          isSynchronous() ? "the CPU" : fmt::format("GPU {}", engine_->cudaDevice()), map_.bytes,
          map_.ringBytes, reusesNccl() ? ", reusing the NCCL communicator" : "");
}

Communicator::~Communicator() = default;

void Communicator::join(const InitArgs& args, Options options, bootstrap::Bootstrap& bootstrap) {
  // Not before the bootstrap root knows of this rank: starting CUDA takes seconds, and may be the end of the
  // process.
  options.device = settleDevice(options.device);
  engine_ = makeEngine(options.device, args.cudaDevice);
  statusBlock_ = engine_->allocator().allocateHost(sizeof(StatusBlock));
  auto* statusBlock = reinterpret_cast<StatusBlock*>(statusBlock_->data());
  status_.attach(statusBlock);
  if (family_) family_->setDevice(rank_, engine_->cudaDevice());
  if (rank_ == 0) root_ = std::make_unique<bootstrap::BootstrapRoot>(rootAddress(args));

  // Half the time, so that a communicator which never becomes ready costs a vote and not the peers' patience.
  const Deadline ballotDeadline = Deadline::after(options.timeoutSeconds / 2);
  const std::vector<PeerInfo> peers = bootstrap.gather(
      PeerInfo{options, kLinkDelayNs, engine_->uuid(),
               nccl::fillBallot(args.ncclComm, options.reuseNccl, engine_->cudaDevice(), ballotDeadline),
               root_ ? root_->listenHandle() : ListenHandle{}});
  checkAgreement(peers);
  rootHandle_ = peers.front().root;
  if (decideReuse(peers, rank_)) borrowed_ = args.ncclComm;

  bootstrap::IpcSocket ipcSocket;
  std::vector ipcAddresses =
      reusesNccl() ? nccl::gatherOverNccl(borrowed_, bootstrap, *engine_, args.id.token, ipcSocket.address())
                   : bootstrap.gather(ipcSocket.address());
  memory::HandleExchange exchange(bootstrap, std::move(ipcSocket), std::move(ipcAddresses));
  nodes_ = topology::findNodes(exchange, engine_->allocator(), topology::hostIdOf(rank_, ranks_));

  map_ = agreeOnMap(bootstrap, *engine_, peers, topology());
  hostCounts_.emplace(engine_->allocator(), map_.countsStride);
  workspaces_ = memory::shareBlocks(exchange, topology(), engine_->allocator(),
                                    makeWorkspace(engine_->allocator(), map_, options.firstStep));
  if (map_.spansNodes()) {
    network_ = std::make_unique<Network>(bootstrap, *nodes_, map_, options.firstStep, *engine_, status_);
  }

  for (const auto& block : workspaces_) workspaceAddresses_.push_back(block ? block->data() : nullptr);
  engine_->attach({rank_, map_, workspaceAddresses_, statusBlock, ranksOnDevice(peers, rank_), options.sms,
                   network_ ? network_->proxyChannel() : ProxyChannel{}});
  watchdog_ = std::make_unique<health::Watchdog>(shareLivenessTable(exchange, topology()), rank_, *engine_,
                                                 map_, workspaceAddresses_, status_,
                                                 network_ ? &network_->proxy() : nullptr);
  bootstrap.barrier();
  watchdog_->start();
}

void Communicator::close() {
  std::exception_ptr failure;
  try {
    engine_->drain();
  } catch (const Error&) {
    failure = std::current_exception();
  }
  if (owned_ && !status_.failed()) owned_->endGently();
  watchdog_.reset();
  status_.end({ncclInvalidUsage, "the communicator has been destroyed"});
  network_.reset();
  bootstrap_.reset();
  root_.reset();
  owned_.reset();
  family_.reset();
  registry_.clear();
  workspaces_.clear();
  hostCounts_.reset();
  if (failure) std::rethrow_exception(failure);
}

epcclLinkRings_t Communicator::linkRings() const {
  if (!network_) return epcclLinkRingsNone;
  return network_->ringsOnGpu() ? epcclLinkRingsGpu : epcclLinkRingsHost;
}

const char* Communicator::nic() const {
  return network_ ? network_->endpoint().deviceInfo().name.c_str() : "";
}

epcclCommStats_t Communicator::stats() const {
  const RankState state = health::readRankState(*engine_, workspaceAddresses_[rank_]);
  return {.peerRows = state.peerRows,
          .netRows = state.netRows,
          .wireBytes = network_ ? network_->endpoint().bytesSent() : 0,
          .wireMessages = network_ ? network_->endpoint().messagesSent() : 0};
}

void Communicator::checkProcess() const {
  if (process_ != getpid())
    fail(ncclInvalidUsage, "comm belongs to the process from which this one was forked");
}

void Communicator::abort() {
  checkProcess();
  watchdog_->abort(
      {ncclRemoteError, fmt::format("rank {} aborted the communicator (epcclCommAbort)", rank_)});
}

bootstrap::Bootstrap& Communicator::bootstrapFor(bootstrap::Purpose purpose) {
  checkProcess();
  status_.check();
  if (const std::optional<int> gone = status_.departedPeer()) fail(ncclRemoteError, "rank {} is gone", *gone);
  if (!bootstrap_) bootstrap_ = std::make_unique<bootstrap::Bootstrap>(rootHandle_, rank_, ranks_, status_);
  bootstrap_->setPurpose(purpose);
  return *bootstrap_;
}

void* Communicator::allocateRegistered(size_t bytes) {
  return registry_.allocate(bootstrapFor(bootstrap::Purpose::kMemAlloc), topology(), engine_->allocator(),
                            bytes);
}

ncclComm_t Communicator::nccl() {
  if (reusesNccl()) return borrowed_;
  if (!owned_) {
    owned_ = family_
                 ? family_->take(rank_, status_)
                 : nccl::OwnedNccl::create(bootstrapFor(bootstrap::Purpose::kGetNccl), engine_->cudaDevice());
  }
  return owned_->get();
}

void Communicator::rejectCollective(bootstrap::Purpose purpose, std::string_view reason) noexcept {
  if (purpose == bootstrap::Purpose::kGetNccl && (reusesNccl() || owned_ || family_)) return;  // nobody waits
  try {
    bootstrapFor(purpose).reject(reason);
  } catch (const std::exception& error) {
    logInfo("rank {} could not tell the others of a rejected call: {}", rank_, error.what());
  }
}

void withdraw(const epcclUniqueId& id, int rank, int ranks, std::string_view reason) noexcept {
  constexpr double kTimeoutSeconds = 30;
  if (rank == 0 && ranks == 1) return;
  try {
    const status::Status status(rank, kTimeoutSeconds);
    bootstrap::Bootstrap(bootstrap::listenHandleOf(id), rank, ranks, status).quit(reason);
  } catch (const std::exception& error) {
    logInfo("rank {} could not tell the others that it failed: {}", rank, error.what());
  }
}

}  // namespace epccl::comm
