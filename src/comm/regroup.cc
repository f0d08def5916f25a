// How the ranks of a Communicator agree on who is in it, and set themselves up anew: after a suspension, or
// to let others in.
#include "base/log.h"
#include "base/random.h"
#include "base/rank_list.h"
#include "bootstrap/root.h"
#include "comm/communicator.h"
#include "comm/fixtures.h"
#include "health/rank_state.h"

namespace epccl::comm {
namespace {

using health::Gossip;
using health::Occasion;
using health::RankSet;

constexpr double kLeastSetUpSeconds = 5;

// While it lives, a short time-out that is meant for calls does not fail the host's work.
class SetUpTime {
 public:
  explicit SetUpTime(status::Status& status) : status_(status) {
    status_.setLeastTimeout(kLeastSetUpSeconds);
  }
  SetUpTime(const SetUpTime&) = delete;
  SetUpTime& operator=(const SetUpTime&) = delete;
  ~SetUpTime() { status_.setLeastTimeout(0); }

 private:
  status::Status& status_;
};

Error asError(const std::exception& error) {
  const auto* known = dynamic_cast<const Error*>(&error);
  return {known != nullptr ? known->code() : ncclSystemError, error.what()};
}

struct Greeting {
  DeviceUuid gpu;
  SocketAddress gossip;
  uint32_t knowsNodes;  // it has last set itself up with these same ranks
};

}  // namespace

void Communicator::awaitCalls(cudaStream_t stream) {
  if (engine_->isCapturing(stream)) fail(ncclInvalidUsage, "stream is being captured");
  if (!status_.failed() && inFlightCalls_.any()) fail(ncclInvalidUsage, "a split call awaits epcclComplete");
  engine_->follow(stream);
  engine_->drain();
  if (map_.masking && !isSettingUp_) gossip_->noteMasked(fixtures_->watchdog().masked());
}

void Communicator::checkIdle() const {
  if (const RankState state = fixtures_->state(); state.started != state.finished)
    fail(ncclInvalidUsage, "a graph with calls of this communicator is still running on another stream");
}

health::Vote Communicator::vote(Occasion occasion, const health::Proposal& proposal) {
  const health::Vote decision = gossip_->agree(occasion, false, proposal);
  if (!isSettingUp_) fixtures_->watchdog().enforceNow();
  return decision;
}

Communicator::Verdict Communicator::agree(cudaStream_t stream) {
  status_.check();
  awaitCalls(stream);
  const RankSet out = vote(Occasion::kAgree).out;
  return {out, std::exchange(reportedOut_, out) != out};
}

// ---- Setting up anew

std::vector<Gossip::Contact> Communicator::setUpAnew(bootstrap::Bootstrap& bootstrap, uint32_t firstStep) {
  const Roster& roster = bootstrap.roster();
  try {
    // Once all have greeted, no watchdog takes what follows for a departure.
    const std::vector<Greeting> greetings = bootstrap.gather(
        Greeting{engine_->uuid(), gossip_->handle().address, roster.members == roster_.members});
    roster_ = {};
    fixtures_->disconnect();
    bootstrap::IpcSocket socket;
    std::vector addresses = bootstrap.gather(socket.address());
    memory::HandleExchange exchange(bootstrap, std::move(socket), std::move(addresses));
    Allocator& allocator = engine_->allocator();
    if (std::ranges::count(greetings, 0U, &Greeting::knowsNodes) != 0) {
      findNodes(exchange);
      registry_.shareAgain(exchange, nodes_->topology, allocator);
    }
    fixtures_->connect(exchange, *nodes_, firstStep,
                       static_cast<int>(std::ranges::count(greetings, engine_->uuid(), &Greeting::gpu)));
    bootstrap.barrier();
    roster_ = roster;
    std::vector<Gossip::Contact> contacts;
    for (int place = 0; place < roster.size(); ++place)
      contacts.push_back({roster.members[place], greetings[place].gossip});
    return contacts;
  } catch (const std::exception& error) {
    bootstrap.quit(error.what());
    throw;
  }
}

std::vector<Gossip::Contact> Communicator::meet(const Gossip::Invitation& invitation,
                                                bootstrap::Purpose purpose) {
  const Roster roster{ranks_, health::ranksIn(invitation.members)};
  status_.forgetDepartures();
  rootHandle_ = invitation.proposal.root;
  try {
    bootstrap_.reset();
    bootstrap_ = std::make_unique<bootstrap::Bootstrap>(rootHandle_, rank_, roster, status_);
    bootstrap_->setPurpose(purpose);
    return setUpAnew(*bootstrap_, invitation.proposal.firstStep);
  } catch (const Error& error) {
    if (roster.isFull()) throw;
    fail(error.code(), "{} (which may number {} from 0 up)", error.what(), listRanks(roster.members));
  }
}

// Ranks vote until the one that has proposed turns out to be the lowest that is not out.
Gossip::Invitation Communicator::convene(Occasion occasion, std::optional<double> secondsToKnock,
                                         bool isDue) {
  for (;;) {
    health::Proposal proposal;
    std::unique_ptr<bootstrap::BootstrapRoot> root;
    if (health::ranksIn(~gossip_->out()).front() == rank_) {
      if (secondsToKnock) proposal.joiners = gossip_->awaitKnocks(*secondsToKnock);
      proposal.epoch = randomValue<uint64_t>() | 1;
      if (isDue || proposal.joiners.any()) {
        root = std::make_unique<bootstrap::BootstrapRoot>(interface_);
        proposal.root = root->listenHandle();
        proposal.firstStep = health::nextStep(fixtures_->state());
      }
    }
    const health::Vote decision = vote(occasion, proposal);
    if (decision.proposal.epoch == 0) continue;
    if (decision.proposal.root.address.valid()) root_ = std::move(root);
    return {decision.proposal, health::firstRanks(ranks_) & (~decision.out | decision.proposal.joiners)};
  }
}

// A rank may fail in the midst of it, so the members vote on the outcome, and try again without it.
RankSet Communicator::regroup(Occasion occasion, std::optional<double> secondsToKnock) {
  const auto purpose =
      occasion == Occasion::kAdmit ? bootstrap::Purpose::kAdmit : bootstrap::Purpose::kResume;
  std::optional<RankSet> failedWithout;
  for (bool isDue = !secondsToKnock;; isDue = true, secondsToKnock.reset()) {
    const Gossip::Invitation invitation = convene(occasion, secondsToKnock, isDue);
    const RankSet& joiners = invitation.proposal.joiners;
    const RankSet out = health::firstRanks(ranks_) & ~invitation.members;
    if (!isDue && joiners.none()) return out;

    // Too short for a fellow that has not waited to take this rank for hung.
    const double secondsToConfirm = std::min(status_.timeoutSeconds() / 4, 1.0);
    const SetUpTime setUpTime(status_);
    isSettingUp_ = true;
    if (fixtures_->isConnected()) fixtures_->watchdog().retire();
    gossip_->expect(invitation);
    std::vector<Gossip::Contact> contacts;
    Error complaint(ncclRemoteError, "another rank could not set itself up");
    try {
      contacts = meet(invitation, purpose);
    } catch (const std::exception& error) {
      complaint = asError(error);
    }
    const health::Vote outcome = gossip_->agree(occasion, contacts.empty());
    if (outcome.objects == 0) {
      if (joiners.any()) gossip_->enter(invitation.proposal.epoch, contacts);
      gossip_->expect(std::nullopt);
      // The joiners need a word from this rank, which may be about to exit. The next call judges a silent
      // one.
      gossip_->awaitAnswers(joiners, true, Deadline::after(secondsToConfirm));
      goOn();
      return out;
    }
    gossip_->expect(std::nullopt);
    // With nobody left to do without, a rank whose own fault it was goes, so that the others need not.
    if (joiners.none() && outcome.out == out &&
        (complaint.code() != ncclRemoteError || std::exchange(failedWithout, out) == out)) {
      throw Error(complaint);
    }
    logWarn("rank {}: {}; the remaining ranks try again, admitting nobody", rank_, complaint.what());
  }
}

void Communicator::goOn() {
  isSettingUp_ = false;
  fixtures_->watchdog().start();
  if (map_.masking) fixtures_->watchdog().enforceNow();
}

// Once resources have been given up, a failure is final.
void Communicator::endOnFailure(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    status_.end(asError(error));
    gossip_->tellAll();
    if (isSettingUp_) fixtures_->disconnect();  // or a graph would run on what is half set up, unwatched
    throw;
  }
}

// ---- Admission

RankSet Communicator::admit(double seconds, cudaStream_t stream) {
  // A rank that only looks for others must not come back unawares, having missed steps.
  const bool mayAsk = isOutside_ || seconds > 0;
  if (!mayAsk || !status_.failed()) status_.check();
  awaitCalls(stream);
  checkIdle();
  if (!isOutside_ && !status_.failed()) {
    try {
      endOnFailure([&] { reportedOut_ = regroup(Occasion::kAdmit, seconds); });
      return reportedOut_;
    } catch (const Error& error) {
      // Before anything was given up, that can only mean that it has just learnt of its eviction.
      if (!mayAsk || isSettingUp_ || error.code() != ncclRemoteError) throw;
    }
  }
  if (!mayAsk || wasAborted_) status_.check();
  return reportedOut_ = askIn(std::max(seconds, status_.timeoutSeconds()));
}

RankSet Communicator::askIn(double seconds) {
  const Gossip::Invitation invitation = gossip_->knock(Deadline::after(seconds, &wasAborted_));
  endOnFailure([&] {
    const SetUpTime setUpTime(status_);
    gossip_->leave();
    isSettingUp_ = true;
    fixtures_->disconnect();
    inFlightCalls_.abandon();
    status_.setSuspended(false);
    status_.revive();
    if (wasAborted_) fail(ncclRemoteError, "rank {} aborted the communicator (epcclCommAbort)", rank_);
    root_.reset();
    gossip_->enter(invitation.proposal.epoch, meet(invitation, bootstrap::Purpose::kAdmit));
    // Until the members have voted on the outcome they do not answer, and this rank must not hold that
    // against them.
    const RankSet members = invitation.members & ~invitation.proposal.joiners;
    if (gossip_->awaitAnswers(members, false, status_.deadlineAfter(3 * status_.timeoutSeconds())).any())
      fail(ncclRemoteError, "the other ranks have not confirmed that this one is admitted");
    isOutside_ = false;
    goOn();
  });
  return health::firstRanks(ranks_) & ~invitation.members;
}

// ---- Suspension

void Communicator::suspend(cudaStream_t stream) {
  if (status_.isSuspended()) return;
  status_.check();
  awaitCalls(stream);
  checkIdle();
  // The first barrier may still need the watchdog, and the second shows that all have retired theirs.
  endOnFailure([&] {
    const auto barrier = [&] {
      map_.masking ? void(vote(Occasion::kSuspend)) : bootstrapFor(bootstrap::Purpose::kSuspend).barrier();
    };
    barrier();
    isSettingUp_ = true;
    fixtures_->watchdog().retire();
    barrier();
    status_.setSuspended(true);
    fixtures_->disconnect();
  });
}

void Communicator::resume() {
  if (!status_.isSuspended()) return status_.check();
  const bool wasLaunched = fixtures_->wasLaunchedOnSince();
  try {
    if (!status_.failed()) fixtures_->reserve();
  } catch (const Error& error) {
    fail(error.code(), "{}; the communicator stays suspended, so free memory and call again", error.what());
  }
  status_.setSuspended(false);
  endOnFailure([&] {
    if (map_.masking) return void(regroup(Occasion::kResume, std::nullopt));
    const SetUpTime setUpTime(status_);
    setUpAnew(bootstrapFor(bootstrap::Purpose::kResume), health::nextStep(fixtures_->state()));
    goOn();
  });
  if (wasLaunched) {
    status_.report({ncclInvalidUsage, fmt::format("rank {}: a graph was launched while the communicator was "
                                                  "suspended, and its calls did nothing",
                                                  rank_)});
  }
}

}  // namespace epccl::comm
