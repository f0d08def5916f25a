#include "health/gossip.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/log.h"
#include "base/rank_list.h"
#include "bootstrap/frames.h"
#include "protocol/signal.h"

namespace epccl::health {
namespace {

using namespace std::chrono_literals;

constexpr int kLooksInATimeOut = 16;
constexpr Judge::Seconds kShortestPeriod = 5ms;
constexpr Judge::Seconds kLongestPeriod = 100ms;
constexpr Judge::Seconds kTellingPeriod = 250ms;
constexpr auto kRepeatAfter = 20ms;

bool takeMark(uint32_t& mark) {
  const std::atomic_ref word(mark);
  return word.load(std::memory_order_relaxed) != 0 && word.exchange(0) != 0;
}

}  // namespace

Gossip::Gossip(Postbox postbox, int rank, int ranks, bool masking, status::Status& status)
    : postbox_(std::move(postbox)),
      rank_(rank),
      ranks_(ranks),
      all_(firstRanks(ranks)),
      masking_(masking),
      status_(status),
      peers_(ranks),
      judge_(rank, ranks, now()),
      rounds_(rank, ranks),
      lookedAt_(now()),
      bell_(eventfd(0, EFD_CLOEXEC)) {
  if (!bell_) failErrno("cannot open an event descriptor (the limit is `ulimit -n`)");
  thread_ = std::thread(&Gossip::run, this);
}

Gossip::~Gossip() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  eventfd_write(bell_.get(), 1);
  thread_.join();
}

// ---- For the rank's other threads

void Gossip::enter(uint64_t epoch, std::span<const Contact> members) {
  const Lock lock(mutex_);
  farewell_ = epoch_ != 0 ? std::optional(report()) : std::nullopt;
  RankSet lostMeanwhile = epoch_ != 0 ? evicted_ | gone_ : RankSet();
  if (invitation_) lostMeanwhile &= ~invitation_->proposal.joiners;
  invitation_.reset();
  epoch_ = epoch;
  members_.reset();
  for (const auto& [rank, address] : members) {
    members_.set(rank);
    peers_[rank] = {.address = address};
  }
  evicted_ = lostMeanwhile & members_;
  gone_.reset();
  untold_ &= outNow();
  judge_ = Judge(rank_, ranks_, now());
  rounds_ = Rounds(rank_, ranks_);
}

void Gossip::leave() {
  const Lock lock(mutex_);
  epoch_ = 0;
}

RankSet Gossip::awaitAnswers(const RankSet& peers, bool needsAll, const Deadline& deadline) {
  Lock lock(mutex_);
  for (Time askedAt{};; news_.wait_for(lock, kRepeatAfter)) {
    status_.check();
    RankSet unheard;
    for (const int peer : ranksIn(peers)) unheard[peer] = peer != rank_ && !judge_.hasHeard(peer);
    if (unheard.none() || (!needsAll && unheard != peers)) return {};
    if (deadline.expired()) return unheard;
    if (now() - askedAt < kRepeatAfter) continue;
    askedAt = now();
    tell(unheard, true);
  }
}

RankSet Gossip::out() const {
  const Lock lock(mutex_);
  return outNow();
}

void Gossip::onEviction(std::function<void()> notify) {
  const Lock lock(mutex_);
  onEviction_ = std::move(notify);
}

void Gossip::noteGone(int peer, bool mayLive) {
  const Lock lock(mutex_);
  if (outNow()[peer]) return;
  gone_.set(peer);
  untold_[peer] = mayLive;
  advanceRound();
}

void Gossip::noteLost(int peer) {
  const Lock lock(mutex_);
  judge_.noteLost(peer);
}

void Gossip::forgetLosses() {
  const Lock lock(mutex_);
  judge_.forgetLosses();
}

void Gossip::noteMasked(const RankSet& masked) {
  const Lock lock(mutex_);
  if (!status_.failed()) evict(masked);
}

Vote Gossip::agree(Occasion occasion, bool objects, const Proposal& proposal) {
  Lock lock(mutex_);
  status_.check();
  rounds_.begin(occasion, objects, proposal);
  roundBegan_ = now();
  const uint64_t sequence = sequence_;
  advanceRound();
  if (sequence == sequence_) tell(fellows(), false);
  while (rounds_.isOpen() && !status_.failed()) {
    if (news_.wait_for(lock, kRepeatAfter) == std::cv_status::timeout && now() - roundBegan_ < period())
      tell(rounds_.lagging(), true);  // later the looks do
  }
  rounds_.abandon();
  status_.check();
  return rounds_.decision();
}

bool Gossip::allHadRefusal() {
  const Lock lock(mutex_);
  const uint64_t ours = status_.rejectedCalls().mark();
  RankSet others;
  for (const int peer : ranksIn(fellows())) others[peer] = peers_[peer].refusals != ours;
  tell(others, true);
  return others.none() && fellows().any();
}

void Gossip::tellAll() {
  const Lock lock(mutex_);
  tell(fellows(), false);
}

// ---- The thread

Gossip::Seconds Gossip::period() const {
  return std::clamp(Seconds(status_.timeoutSeconds()) / kLooksInATimeOut, kShortestPeriod, kLongestPeriod);
}

void Gossip::run() {
  pthread_setname_np(pthread_self(), "epccl-gossip");
  const auto [remote, local] = postbox_.fds();
  std::array<pollfd, 3> watched{{{remote, POLLIN, 0}, {local, POLLIN, 0}, {bell_.get(), POLLIN, 0}}};
  for (Lock lock(mutex_); !stopping_;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(lookedAt_ + period() - now());
    lock.unlock();
    poll(watched.data(), watched.size(), std::max(static_cast<int>(left.count()), 0));
    lock.lock();
    try {
      notePause();
      // Before the look, which may judge their senders; but no flood may hold that up.
      for (int count = 0; count < 4 * ranks_; ++count) {
        const std::optional<Postbox::Letter> letter = postbox_.tryReceive();
        if (!letter) break;
        receive(*letter);
      }
      if (const Time time = notePause(); time - lookedAt_ >= period()) look(time);
    } catch (const std::exception& error) {
      logTrace("rank {} dropped a letter: {}", rank_, error.what());
    }
  }
}

// Gives the time.
Gossip::Time Gossip::notePause() {
  const Time time = now();
  if (time - lookedAt_ - kLongestPeriod > Seconds(status_.timeoutSeconds()) / 4) judge_.excuse(time);
  return time;
}

Judge::Look Gossip::readWaits(Time time) {
  Judge::Look found{.lagging = rounds_.lagging(), .isActive = rounds_.isOpen() || awaitsKnocks_};
  overduePeer_.reset();
  for (int peer = kProxyPeer; peer < ranks_; ++peer) {
    Waits::Marks& marks = status_.block().waits.of(peer);
    const bool isAwaited = takeMark(marks.awaited);
    const bool isOverdue = takeMark(marks.overdue);
    if (isOverdue) overduePeer_ = peer;
    // Its own blocks are no excuse, and nor is its proxy, which marks the peers that hold it up.
    if (peer < 0) continue;
    found.isActive |= isAwaited;
    found.awaited[peer] = isAwaited;
    found.overdue[peer] = isOverdue;
  }
  if (time - roundBegan_ > Seconds(status_.timeoutSeconds())) found.overdue |= found.lagging;
  return found;
}

void Gossip::look(Time time) {
  lookedAt_ = time;
  const Seconds timeout(status_.timeoutSeconds());
  const Judge::Look found = readWaits(time);
  if (epoch_ == 0 || status_.failed()) return;
  judge_.observe(found, time, timeout);

  if (!masking_) {
    if (const RankSet culprits = judge_.culprits(); culprits.any() || judge_.isIdle())
      status_.blame(ranksIn(culprits));
  } else {
    const Judge::Ruling ruling = judge_.rule(all_ & ~outNow());
    for (const int peer : ranksIn(ruling.dead)) {
      logWarn("rank {}: rank {} is gone: its process ended, or the connection to it broke; it is masked",
              rank_, peer);
    }
    gone_ |= ruling.dead;
    untold_ |= ruling.dead;
    if (ruling.dead.any() && onEviction_) onEviction_();
    evict(ruling.hung & ~ruling.dead, "held up a call for longer than the time-out");
    advanceRound();
    boundWait(time);
  }

  if (rounds_.isOpen()) tell(rounds_.lagging(), true);
  if (found.isActive && (judge_.isUrgent() || time - askedAt_ >= timeout / kLooksInATimeOut)) {
    askedAt_ = time;
    tell(fellows(), true);
  }
  if (time - toldAt_ >= kTellingPeriod) {
    toldAt_ = time;
    tell(untold_, true);
  }
}

// With masking the engine never gives up by itself.
void Gossip::boundWait(Time time) {
  if (!overduePeer_) return;
  const Seconds timeout(status_.timeoutSeconds());
  const bool isNew = Judge::isAnotherWait(time - std::exchange(overdueAt_, time), timeout);
  if (isNew || judge_.isExcused()) overdueSince_ = time;
  const bool isOver = time - overdueSince_ >= Seconds(status_.overtimeSeconds());
  if (!isNew && !isOver) return;
  const uint64_t call = std::atomic_ref(status_.block().waits.call);
  const auto waited = std::chrono::duration_cast<std::chrono::nanoseconds>(time - overdueSince_ + timeout);
  const Error error = describe({FaultKind::kTimeout, *overduePeer_, static_cast<Operation>(valueOf(call)),
                                stepOf(call), waited.count()},
                               rank_);
  if (isOver) return status_.end(error);
  logInfo("{}; with masking the call goes on", error.what());
}

// With a reason, it is this rank's own finding.
void Gossip::evict(const RankSet& ranks, const char* reason) {
  const RankSet fresh = ranks & fellows();
  evicted_ |= RankSet(ranks & members_).reset(rank_);
  if (fresh.none()) return;
  untold_ |= fresh;
  overdueSince_ = now();
  if (onEviction_) onEviction_();
  if (reason == nullptr) return;
  logWarn("rank {}: {} {}, and will be masked", rank_, listRanks(ranksIn(fresh)), reason);
  tell(fellows() | fresh, false);
}

void Gossip::advanceRound() {
  if (!rounds_.isOpen() || status_.failed()) return;
  try {
    // Every call before the round is over here, so what this rank has found may now hold for all.
    evicted_ |= gone_;
    bool hasNews = rounds_.advance(outNow());
    for (const int peer : ranksIn(rounds_.lagging())) {
      if (!judge_.hasFailed(peer)) continue;
      evict(RankSet().set(peer));
      hasNews |= rounds_.advance(outNow());
    }
    if (!rounds_.isOpen()) evict(rounds_.decision().out);
    if (hasNews) tell(fellows(), false);
  } catch (const Error& error) {
    tell(fellows(), false);
    status_.end(error);
  }
  if (!rounds_.isOpen() || status_.failed()) news_.notify_all();
}

// ---- Letters

Gossip::Report Gossip::report() {
  Report ours{.epoch = epoch_,
              .sequence = ++sequence_,
              .refusals = status_.rejectedCalls().mark(),
              .out = outNow(),
              .evicted = evicted_,
              .standing = judge_.standing(now()),
              .vote = rounds_.vote(),
              .decision = rounds_.decision()};
  ours.standing.failed = status_.failed();
  return ours;
}

void Gossip::send(const SocketAddress& to, const Report& report) const {
  postbox_.send(to, Postbox::Kind::kReport, bootstrap::toBytes(report));
}

void Gossip::tell(const RankSet& peers, bool asks) {
  if (peers.none()) return;
  Report ours = report();
  ours.asks = asks;
  for (const int peer : ranksIn(peers)) {
    send(peers_[peer].address, ours);
    if (asks) judge_.asked(peer, now());
  }
}

void Gossip::receive(const Postbox::Letter& letter) {
  if (letter.kind != Postbox::Kind::kReport) return hearAtDoor(letter);
  if (letter.rank >= ranks_ || letter.rank == rank_ || epoch_ == 0) return;
  std::string_view body = letter.body;
  const auto theirs = bootstrap::take<Report>(body);
  if (theirs.standing.failed != 0 && outNow()[letter.rank]) {
    untold_.reset(letter.rank);
    peers_[letter.rank].answeredAt = now();
  }
  theirs.epoch == epoch_ ? hear(letter, theirs) : hearOtherEpoch(letter, theirs);
}

void Gossip::hear(const Postbox::Letter& letter, const Report& theirs) {
  const int peer = letter.rank;
  if (theirs.sequence < peers_[peer].sequence) return;
  peers_[peer].sequence = theirs.sequence;
  peers_[peer].refusals = theirs.refusals;
  peers_[peer].answeredAt = now();
  // What a rank says once it has failed, or is out, binds nobody.
  const bool counts = masking_ && theirs.standing.failed == 0 && !status_.failed();
  if (counts && theirs.out[rank_]) {
    if (withstands(peer, theirs))
      evict(sideOf(peer, theirs), "went on without this rank while cut off from it");
  } else if (counts && !outNow()[peer]) {
    evict(theirs.evicted);
  }
  const bool isFirst = !judge_.hasHeard(peer);
  judge_.heard(peer, theirs.standing, now());
  if (!outNow()[peer]) rounds_.heard(peer, theirs.vote, theirs.decision);
  advanceRound();
  if (theirs.asks != 0) send(letter.from, report());
  if (isFirst) news_.notify_all();
}

// The sender is in an earlier life, or has yet to hear how the last epoch ended, or is ahead.
void Gossip::hearOtherEpoch(const Postbox::Letter& letter, const Report& theirs) {
  if (invitation_ && !knocks_ && theirs.epoch == invitation_->proposal.epoch) return;
  const bool isRejection = theirs.rejects == epoch_ && theirs.standing.failed == 0 && !status_.failed();
  const bool withstood = isRejection && withstands(letter.rank, theirs);
  if (theirs.asks == 0 && !withstood) return;
  if (farewell_ && theirs.epoch == farewell_->epoch && !farewell_->out[letter.rank]) {
    farewell_->sequence = ++sequence_;
    return send(letter.from, *farewell_);
  }
  Report ours = report();
  ours.rejects = theirs.epoch;
  ours.prevails = withstood;
  send(letter.from, ours);
}

// Those that have gone on with a peer that is without this rank. The peer also counts on ranks that are with
// this one, if the two have evicted only each other or a cut has healed early.
RankSet Gossip::sideOf(int peer, const Report& theirs) const {
  RankSet side;
  if ((theirs.out & fellows()).any()) {
    for (const int rank : ranksIn(all_ & ~theirs.out))
      side[rank] = now() - peers_[rank].answeredAt >= kPresence;
  }
  return side.set(peer);
}

// The peer goes on without this rank. If so must this one, it fails.
bool Gossip::withstands(int peer, const Report& theirs) {
  const RankSet side = all_ & ~theirs.out;
  const bool isOut = outNow()[peer];
  // A rank that has asked in vain was cut off, and not late.
  const bool contests = isOut || (theirs.epoch == epoch_ && judge_.isUnreachable(peer));
  if (theirs.prevails == 0 && contests && prevails(all_ & ~outNow() & ~(isOut ? RankSet() : side), side)) {
    return true;
  }
  status_.end(describeEviction(rank_, peer));
  if (onEviction_) onEviction_();
  news_.notify_all();
  return false;
}

}  // namespace epccl::health
