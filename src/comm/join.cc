// How a Communicator is constructed: the ranks introduce themselves over the bootstrap, find their nodes, and
// make and share their resources.
#include <algorithm>

#include "base/log.h"
#include "base/random.h"
#include "base/rank_list.h"
#include "bootstrap/descriptor_limit.h"
#include "bootstrap/root.h"
#include "bootstrap/unique_id.h"
#include "comm/communicator.h"
#include "comm/engines.h"
#include "comm/fixtures.h"
#include "comm/peer_info.h"
#include "nccl/borrowed.h"
#include "nccl/owned.h"

namespace epccl::comm {
namespace {

constexpr double kHearingSeconds = 10;

// That of the ranks which `known` belongs to.
SocketAddress interfaceFor(const ListenHandle& known) {
  const SocketAddress loopback = SocketAddress::loopback();
  return known.address.host() == loopback.host() ? loopback : socketInterfaces().front().address;
}

bool decideReuse(std::span<const PeerInfo> peers, int rank) {
  std::vector<nccl::Ballot> ballots;
  for (const PeerInfo& peer : peers) ballots.push_back(peer.ballot);
  const nccl::Verdict verdict = nccl::countVotes(ballots);
  if (!verdict.reuse) logInfo("rank {}: not reusing the NCCL communicator ({})", rank, verdict.objections);
  return verdict.reuse;
}

WorkspaceMap agreeOnMap(bootstrap::Bootstrap& bootstrap, Engine& engine, std::span<const PeerInfo> peers,
                        const Topology& ofPlaces) {
  const Options& options = peers.front().options;
  const int ranks = options.maxRanks;
  const bool spansNodes = ofPlaces.nodes() > 1 || options.growsAcrossNodes;
  const Topology topology = Fixtures::topologyOf(bootstrap.roster(), ofPlaces, spansNodes);
  // An inbox in host memory would be polled across PCIe.
  const bool pushes =
      engine.cudaDevice() >= 0 && !spansNodes && engine.allocator().sharing() != Sharing::kHost;
  uint64_t ringBytes = options.ringBytes;
  if (ringBytes == 0) {  // different GPUs may suggest different sizes
    const uint64_t suggested = engine.defaultRingBytes(ranks, fewestRanksOnDevice(peers));
    ringBytes = std::ranges::max(bootstrap.gather(suggested));
    if (pushes) ringBytes = std::min(ringBytes, mostRingBytesBesideInbox(ranks));
  }
  const uint64_t linkRingBytes = options.linkRingBytes != 0
                                     ? options.linkRingBytes
                                     : defaultLinkRingBytes(topology, engine.cudaDevice() >= 0);
  return WorkspaceMap::make({ranks, ringBytes, options.splitTokens, options.splitRowBytes,
                             spansNodes ? &topology : nullptr, linkRingBytes, options.masking, pushes});
}

const char* nameOf(Sharing sharing) {
  return sharing == Sharing::kFabric ? " over multi-node NVLink"
         : sharing == Sharing::kHost ? " in host memory"
                                     : "";
}

}  // namespace

// What a rank that joins takes over.
struct Communicator::Terms {
  WorkspaceMap map;
  epcclDevice_t device;
  uint32_t linkDelayNs;
  Sharing sharing;
  int32_t sms;  // but for this
};

Communicator::Communicator(const InitArgs& args, const Options& options)
    : rank_(args.rank),
      ranks_(options.maxRanks),
      roster_(Roster::ofFirst(args.ranks, ranks_)),
      reportedOut_(health::firstRanks(ranks_) & ~health::firstRanks(args.ranks)),
      status_(args.rank, options.timeoutSeconds),
      registry_(args.rank),
      family_(args.family) {
  static std::once_flag logged;
  std::call_once(logged, logVersion);
  bootstrap::allowDescriptorsFor(ranks_);
  {
    bootstrap::Bootstrap bootstrap(args.id, rank_, roster_, status_);
    try {
      interface_ = interfaceFor(args.id);
      health::Postbox postbox(interface_, rank_);
      const std::vector<PeerInfo> peers = introduce(bootstrap, args, options, postbox);
      memory::HandleExchange exchange = openHandleExchange(bootstrap, args.id);
      findNodes(exchange);
      makeResources(exchange, peers, std::move(postbox));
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

Communicator::Communicator(const ListenHandle& token, int rank, const Options& options)
    : rank_(rank),
      ranks_(0),
      interface_(interfaceFor(token)),
      isOutside_(true),
      status_(rank, options.timeoutSeconds),
      registry_(rank) {
  health::Postbox postbox(interface_, rank_);
  postbox.setToken(token.token);
  const health::Gossip::Charter charter =
      health::Gossip::fetchCharter(postbox, token.address, status_.deadline());
  std::string_view bytes = charter.terms;
  auto terms = bootstrap::take<Terms>(bytes);
  ranks_ = terms.map.ranks;
  if (rank_ >= ranks_)
    fail(ncclInvalidArgument, "rank is {}, but the communicator has room for {} (config->maxRanks)", rank_,
         ranks_);
  Options own = options;
  startEngine(own, -1);
  if (own.device != terms.device || kLinkDelayNs != terms.linkDelayNs)
    fail(ncclInvalidUsage, "the communicator has another engine (config->device, EPCCL_DEVICE) or build");
  bootstrap::allowDescriptorsFor(ranks_);
  terms.sms = options.sms;
  startGossip(std::move(postbox), terms);
  gossip_->addContacts(charter.contacts);

  root_ = std::make_unique<bootstrap::BootstrapRoot>(interface_);
  const health::Gossip::Invitation alone{{.root = root_->listenHandle(), .firstStep = options.firstStep},
                                         health::RankSet().set(rank_)};
  gossip_->enter(randomValue<uint64_t>() | 1, meet(alone, bootstrap::Purpose::kAdmit));
  reportedOut_ = health::firstRanks(ranks_) & ~alone.members;
  goOn();
}

void Communicator::startEngine(Options& options, int cudaDevice) {
  options.device = settleDevice(options.device);
  engine_ = makeEngine(options.device, cudaDevice);
  statusBlock_ = engine_->allocator().allocateHost(sizeof(StatusBlock));
  status_.attach(reinterpret_cast<StatusBlock*>(statusBlock_->data()));
}

void Communicator::startGossip(health::Postbox postbox, const Terms& terms) {
  map_ = terms.map;
  firstSharing_ = terms.sharing;
  status_.setMasking(map_.masking);
  hostCounts_.emplace(engine_->allocator(), map_.countsStride);
  gossip_ = std::make_unique<health::Gossip>(std::move(postbox), rank_, ranks_, map_.masking, status_);
  if (map_.masking) gossip_->setTerms(bootstrap::toBytes(terms));
  fixtures_ = std::make_unique<Fixtures>(rank_, map_, terms.sms, *engine_, status_, *gossip_);
}

void Communicator::findNodes(memory::HandleExchange& exchange) {
  nodes_ = topology::findNodes(exchange, engine_->allocator(), topology::hostIdOf(rank_, ranks_),
                               engine_->pciBusId(), firstSharing_);
  nodeCount_ = nodes_->topology.nodes();
  node_ = nodes_->topology.nodeOf(exchange.bootstrap().rank());
}

std::vector<PeerInfo> Communicator::introduce(bootstrap::Bootstrap& bootstrap, const InitArgs& args,
                                              Options options, const health::Postbox& postbox) {
  // Not before the root knows of this rank: starting CUDA takes seconds, and may be the end of the process.
  startEngine(options, args.cudaDevice);
  if (family_) family_->setDevice(rank_, engine_->cudaDevice());
  if (rank_ == 0) root_ = std::make_unique<bootstrap::BootstrapRoot>(interface_);

  // Half the time, so that a communicator which never becomes ready costs a vote and not a peer's time-out.
  const Deadline ballotDeadline = Deadline::after(options.timeoutSeconds / 2);
  std::vector<PeerInfo> peers = bootstrap.gather(
      PeerInfo{options,
               kLinkDelayNs,
               engine_->uuid(),
               nccl::fillBallot(args.ncclComm, options.reuseNccl, engine_->cudaDevice(), ballotDeadline),
               root_ ? root_->listenHandle() : ListenHandle{},
               {postbox.handle().address, randomValue<Token>()},
               randomValue<uint64_t>() | 1});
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

void Communicator::makeResources(memory::HandleExchange& exchange, std::span<const PeerInfo> peers,
                                 health::Postbox postbox) {
  bootstrap::Bootstrap& bootstrap = exchange.bootstrap();
  const Options& options = peers[rank_].options;
  postbox.setToken(peers.front().gossip.token);
  startGossip(std::move(postbox), {agreeOnMap(bootstrap, *engine_, peers, nodes_->topology), options.device,
                                   kLinkDelayNs, engine_->allocator().sharing(), options.sms});
  std::vector<health::Gossip::Contact> contacts;
  for (const int peer : roster_.members) contacts.push_back({peer, peers[peer].gossip.address});
  gossip_->enter(peers.front().epoch, contacts);

  fixtures_->connect(exchange, *nodes_, options.firstStep, ranksOnDevice(peers, rank_));
  // Where datagrams do not get through, one late rank would make all the others look hung.
  if (map_.masking) {
    const health::RankSet unheard =
        gossip_->awaitAnswers(health::setOf(roster_.members), true, status_.deadlineAfter(kHearingSeconds));
    if (unheard.any()) {
      fail(ncclSystemError,
           "masking needs UDP between the ranks' socket interfaces, but {} did not answer {}",
           listRanks(health::ranksIn(unheard)), gossip_->handle().address.toString());
    }
  }
  bootstrap.barrier();
  goOn();
}

}  // namespace epccl::comm
