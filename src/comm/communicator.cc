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

SocketAddress hubAddress(const InitArgs& seat) {
  const SocketAddress loopback = SocketAddress::loopback();
  return seat.id.address.host() == loopback.host() ? loopback : socketInterfaces().front().address;
}

bool decideReuse(std::span<const PeerInfo> profiles, int rank) {
  std::vector<Ballot> ballots;
  for (const PeerInfo& profile : profiles) ballots.push_back(profile.ballot);
  const Verdict verdict = countVotes(ballots);
  if (!verdict.reuse) logInfo("rank {}: not reusing the NCCL communicator ({})", rank, verdict.objections);
  return verdict.reuse;
}

WorkspaceMap agreeOnMap(Bootstrap& rendezvous, const Engine& engine, std::span<const PeerInfo> profiles,
                        const Topology& topology) {
  const Options& options = profiles.front().options;
  uint64_t ringBytes = options.ringBytes;
  if (ringBytes == 0) {  // different GPUs may suggest different sizes
    const uint64_t suggested = engine.defaultRingBytes(rendezvous.ranks(), fewestRanksOnDevice(profiles));
    ringBytes = std::ranges::max(rendezvous.gather(suggested));
  }
  const uint64_t linkRingBytes = options.linkRingBytes != 0
                                     ? options.linkRingBytes
                                     : defaultLinkRingBytes(topology, engine.cudaDevice() >= 0);
  return WorkspaceMap::make({rendezvous.ranks(), ringBytes, options.splitTokens, options.splitRowBytes,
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
std::unique_ptr<Memory> shareRoll(Bootstrap& rendezvous, const IpcSocket& mailbox,
                                  std::span<const IpcSocket::Address> mailboxes, const Topology& topology) {
  cpu::HostAllocator host;
  int first = 0;
  while (topology.nodeOf(first) != topology.nodeOf(rendezvous.rank())) ++first;
  ShareableMemory made = rendezvous.rank() == first
                             ? host.allocateShareable(LivenessTable::bytesFor(rendezvous.ranks()))
                             : ShareableMemory{};
  return std::move(shareBlocks(rendezvous, mailbox, mailboxes, topology, host, std::move(made))[first]);
}

}  // namespace

Communicator::Communicator(const InitArgs& seat, const Options& options)
    : rank_(seat.rank),
      ranks_(seat.ranks),
      status_(seat.rank, options.timeoutSeconds),
      windows_(seat.rank),
      family_(seat.family) {
  static std::once_flag introduced;
  std::call_once(introduced, logVersion);
  allowDescriptorsFor(ranks_);
  {
    Bootstrap rendezvous(seat.id, rank_, ranks_, status_);
    try {
      join(seat, options, rendezvous);
    } catch (const std::exception& error) {
      rendezvous.quit(error.what());
      throw;
    }
  }
  retireUniqueId(seat.id);
  logInfo("rank {} of {}: ready on {}, {} bytes of workspace, rings of {}{}", rank_, ranks_,
          isSynchronous() ? "the CPU" : fmt::format("GPU {}", engine_->cudaDevice()), map_.bytes,
          map_.ringBytes, reusesNccl() ? ", reusing the NCCL communicator" : "");
}

Communicator::~Communicator() = default;

void Communicator::join(const InitArgs& seat, Options options, Bootstrap& rendezvous) {
  // Not before the hub knows of this rank: starting CUDA takes seconds, and may be the end of the process.
  options.device = settleDevice(options.device);
  engine_ = makeEngine(options.device, seat.cudaDevice);
  link_ = engine_->allocator().allocateHost(sizeof(StatusBlock));
  auto* link = reinterpret_cast<StatusBlock*>(link_->data());
  status_.attach(link);
  if (family_) family_->setDevice(rank_, engine_->cudaDevice());
  if (rank_ == 0) hub_ = std::make_unique<BootstrapRoot>(hubAddress(seat));

  // Half the time, so that a communicator which never becomes ready costs a vote and not the peers' patience.
  const Deadline ballotDeadline = Deadline::after(options.timeoutSeconds / 2);
  const std::vector<PeerInfo> profiles = rendezvous.gather(
      PeerInfo{options, kLinkDelayNs, engine_->uuid(),
               fillBallot(seat.ncclComm, options.reuseNccl, engine_->cudaDevice(), ballotDeadline),
               hub_ ? hub_->invitation() : Invitation{}});
  checkAgreement(profiles);
  hubInvitation_ = profiles.front().hub;
  if (decideReuse(profiles, rank_)) borrowed_ = seat.ncclComm;

  const IpcSocket mailbox;
  const std::vector<IpcSocket::Address> mailboxes =
      reusesNccl() ? gatherOverNccl(borrowed_, rendezvous, *engine_, seat.id.token, mailbox.address())
                   : rendezvous.gather(mailbox.address());
  nodes_ = findNodes(rendezvous, mailbox, mailboxes, engine_->allocator(), hostIdOf(rank_, ranks_));

  map_ = agreeOnMap(rendezvous, *engine_, profiles, topology());
  hostCounts_.emplace(engine_->allocator(), map_.countsStride);
  workspaces_ = shareBlocks(rendezvous, mailbox, mailboxes, topology(), engine_->allocator(),
                            makeWorkspace(engine_->allocator(), map_, options.firstStep));
  if (map_.spansNodes()) {
    network_ = std::make_unique<Network>(rendezvous, *nodes_, map_, options.firstStep, *engine_, status_);
  }

  for (const auto& block : workspaces_) workspaceAddresses_.push_back(block ? block->data() : nullptr);
  engine_->attach({rank_, map_, workspaceAddresses_, link, ranksOnDevice(profiles, rank_), options.sms,
                   network_ ? network_->port() : ProxyChannel{}});
  watchdog_ =
      std::make_unique<Watchdog>(shareRoll(rendezvous, mailbox, mailboxes, topology()), rank_, *engine_, map_,
                                 workspaceAddresses_, status_, network_ ? &network_->proxy() : nullptr);
  rendezvous.barrier();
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
  rendezvous_.reset();
  hub_.reset();
  owned_.reset();
  family_.reset();
  windows_.clear();
  workspaces_.clear();
  hostCounts_.reset();
  if (failure) std::rethrow_exception(failure);
}

epcclLinkRings_t Communicator::linkRings() const {
  if (!network_) return epcclLinkRingsNone;
  return network_->ringsOnGpu() ? epcclLinkRingsGpu : epcclLinkRingsHost;
}

const char* Communicator::nic() const { return network_ ? network_->mesh().deviceInfo().name.c_str() : ""; }

epcclCommStats_t Communicator::stats() const {
  const RankState state = readRankState(*engine_, workspaceAddresses_[rank_]);
  return {.peerRows = state.peerRows,
          .netRows = state.netRows,
          .wireBytes = network_ ? network_->mesh().bytesSent() : 0,
          .wireMessages = network_ ? network_->mesh().messagesSent() : 0};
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

Bootstrap& Communicator::meet(Purpose purpose) {
  checkProcess();
  status_.check();
  if (const std::optional<int> gone = status_.departedPeer()) fail(ncclRemoteError, "rank {} is gone", *gone);
  if (!rendezvous_) rendezvous_ = std::make_unique<Bootstrap>(hubInvitation_, rank_, ranks_, status_);
  rendezvous_->setPurpose(purpose);
  return *rendezvous_;
}

void* Communicator::allocateWindow(size_t bytes) {
  return windows_.allocate(meet(Purpose::kMemAlloc), topology(), engine_->allocator(), bytes);
}

ncclComm_t Communicator::nccl() {
  if (reusesNccl()) return borrowed_;
  if (!owned_) {
    owned_ = family_ ? family_->take(rank_, status_)
                     : OwnedNccl::create(meet(Purpose::kGetNccl), engine_->cudaDevice());
  }
  return owned_->get();
}

void Communicator::refuseMeeting(Purpose purpose, std::string_view reason) noexcept {
  if (purpose == Purpose::kGetNccl && (reusesNccl() || owned_ || family_)) return;  // nobody waits
  try {
    meet(purpose).refuse(reason);
  } catch (const std::exception& error) {
    logInfo("rank {} could not tell the others of a refused call: {}", rank_, error.what());
  }
}

void withdraw(const epcclUniqueId& id, int rank, int ranks, std::string_view reason) noexcept {
  constexpr double kPatienceSeconds = 30;
  if (rank == 0 && ranks == 1) return;
  try {
    const Status status(rank, kPatienceSeconds);
    Bootstrap(invitationOf(id), rank, ranks, status).quit(reason);
  } catch (const std::exception& error) {
    logInfo("rank {} could not tell the others that it failed: {}", rank, error.what());
  }
}

}  // namespace epccl::comm
