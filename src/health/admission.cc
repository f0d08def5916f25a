// The part of Gossip by which a rank comes in. It knocks at every member that it knows, and learns of more
// from their answers. The lowest member proposes those that knock, and all members then answer with an
// invitation.
#include <algorithm>
#include <utility>

#include "bootstrap/frames.h"
#include "health/gossip.h"

namespace epccl::health {
namespace {

using namespace std::chrono_literals;
using Kind = Postbox::Kind;

constexpr auto kKnockPeriod = 20ms;
constexpr size_t kMostContacts = 8;

Gossip::Charter parseCharter(std::string_view bytes) {
  Gossip::Charter charter;
  for (auto count = bootstrap::take<uint8_t>(bytes); count > 0; --count)
    charter.contacts.push_back(bootstrap::take<Gossip::Contact>(bytes));
  charter.terms = bytes;
  return charter;
}

}  // namespace

Gossip::Charter Gossip::fetchCharter(Postbox& postbox, const SocketAddress& member,
                                     const Deadline& deadline) {
  for (;;) {
    postbox.send(member, Kind::kEnquiry, {});
    std::this_thread::sleep_for(kKnockPeriod);
    while (const std::optional<Postbox::Letter> letter = postbox.tryReceive()) {
      if (letter->kind == Kind::kCharter) return parseCharter(letter->body);
    }
    deadline.check(
        fmt::format("asking the token's rank at {} (UDP), which must be alive", member.toString()));
  }
}

void Gossip::setTerms(std::string terms) {
  const Lock lock(mutex_);
  terms_ = std::move(terms);
}

void Gossip::addContacts(std::span<const Contact> contacts) {
  const Lock lock(mutex_);
  learn(contacts);
}

void Gossip::learn(std::span<const Contact> contacts) {
  for (const auto& [rank, address] : contacts) {
    if (rank >= 0 && rank < ranks_ && rank != rank_) peers_[rank].address = address;
  }
}

std::string Gossip::charter() const {
  std::string contacts;
  uint8_t count = 0;
  for (const int rank : ranksIn(all_ & ~outNow())) {
    if (count == kMostContacts) break;
    contacts += bootstrap::toBytes(Contact{rank, peers_[rank].address});
    ++count;
  }
  return bootstrap::toBytes(count) + contacts + terms_;
}

RankSet Gossip::awaitKnocks(double seconds) {
  Lock lock(mutex_);
  awaitsKnocks_ = true;
  for (const Time began = now();; news_.wait_for(lock, kKnockPeriod)) {
    RankSet knocking;
    RankSet awaited;
    for (const int rank : ranksIn(outNow())) {
      const Peer& peer = peers_[rank];
      knocking[rank] = now() - peer.knockedAt < kPresence;
      awaited[rank] =
          !knocking[rank] && peer.address.valid() && now() - std::max(peer.answeredAt, began) < kPresence;
    }
    if (awaited.none() || now() - began >= Seconds(seconds) || status_.failed()) {
      awaitsKnocks_ = false;
      return knocking;
    }
    tell(awaited, true);
  }
}

void Gossip::expect(const std::optional<Invitation>& invitation) {
  const Lock lock(mutex_);
  invitation_ = invitation;
  if (!invitation) return;
  for (const int rank : ranksIn(invitation->proposal.joiners & all_)) {
    peers_[rank].knockedAt = {};
    postbox_.send(peers_[rank].knocker, Kind::kInvitation, bootstrap::toBytes(*invitation));
  }
}

Gossip::Invitation Gossip::knock(const Deadline& deadline) {
  Lock lock(mutex_);
  knocks_ = true;
  invitation_.reset();
  // Invitations to an earlier attempt may still be on their way.
  for (; !invitation_ && !deadline.expired(); news_.wait_for(lock, kKnockPeriod)) {
    for (const int rank : ranksIn(RankSet(all_).reset(rank_)))
      postbox_.send(peers_[rank].address, Kind::kKnock, {});
  }
  knocks_ = false;
  if (!invitation_) deadline.check("waiting for the other ranks to call epcclCommAdmit");
  answered_ = invitation_->proposal.epoch;
  return *std::exchange(invitation_, std::nullopt);
}

void Gossip::hearAtDoor(const Postbox::Letter& letter) {
  std::string_view body = letter.body;
  if (knocks_) {
    if (letter.kind == Kind::kCharter) learn(parseCharter(body).contacts);
    if (letter.kind != Kind::kInvitation) return;
    const auto invitation = bootstrap::take<Invitation>(body);
    if (invitation.proposal.epoch == answered_ || !invitation.proposal.joiners[rank_]) return;
    invitation_ = invitation;
    return news_.notify_all();
  }
  if (epoch_ == 0 || terms_.empty() || status_.failed()) return;
  if (letter.kind == Kind::kEnquiry) return postbox_.send(letter.from, Kind::kCharter, charter());
  if (letter.kind != Kind::kKnock || letter.rank >= ranks_ || !outNow()[letter.rank]) return;

  // Of two processes that ask for one rank, the first keeps its turn for as long as it asks.
  Peer& peer = peers_[letter.rank];
  const bool isSame = peer.knocker.valid() && peer.knocker.toString() == letter.from.toString();
  if (invitation_ && invitation_->proposal.joiners[letter.rank]) {
    if (isSame) postbox_.send(letter.from, Kind::kInvitation, bootstrap::toBytes(*invitation_));
    return;
  }
  if (isSame || now() - peer.knockedAt >= kPresence) {
    peer.knocker = letter.from;
    peer.knockedAt = now();
  }
  postbox_.send(letter.from, Kind::kCharter, charter());
}

}  // namespace epccl::health
