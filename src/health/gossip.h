// The thread through which the hosts of a communicator agree on who is in it. It makes no CUDA call, and
// outlives the workspaces and connections. Ranks talk only while one of them waits or is out.
//
// An epoch lasts from one admission to the next. Within it a rank that is out stays out, and whoever learns
// of an eviction joins in it. A rank that hears that it is out gives way, unless it too has gone on without
// the teller; then prevails() says which side does.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "health/judge.h"
#include "health/postbox.h"
#include "health/rounds.h"
#include "status/status.h"

namespace epccl::health {

// Its members are for any thread, but those that wait are for one at a time.
class Gossip {
 public:
  struct Contact {
    int32_t rank;
    SocketAddress address;
  };
  // What a process learns before it joins.
  struct Charter {
    std::vector<Contact> contacts;  // a few of the members
    std::string terms;
  };
  struct Invitation {
    Proposal proposal;
    RankSet members;  // with the joiners
  };

  // Without `masking` it evicts nobody, and only finds out who is to blame. The status must be attached, and
  // outlive this.
  Gossip(Postbox postbox, int rank, int ranks, bool masking, status::Status& status);
  ~Gossip();

  [[nodiscard]] ListenHandle handle() const { return postbox_.handle(); }

  // ---- Epochs. Outside one, this rank hears only of its admission.
  void enter(uint64_t epoch, std::span<const Contact> members);
  void leave();
  // Until all of `peers` have answered in this epoch, or any. Returns those that have not, if too many.
  RankSet awaitAnswers(const RankSet& peers, bool needsAll, const Deadline& deadline);

  // ---- Who is out.
  [[nodiscard]] RankSet out() const;
  void onEviction(std::function<void()> notify);  // which must not wait
  void noteGone(int peer, bool mayLive);          // every rank finds that for itself, each at its own time
  void noteLost(int peer);                        // the connection to it has ended
  void forgetLosses();
  void noteMasked(const RankSet& masked);
  // Collective among the ranks that are not out. Throws once this rank has failed.
  Vote agree(Occasion occasion, bool objects, const Proposal& proposal = {});

  // Whether all peers have had as many calls refused here as this rank, so far as they have said. It asks
  // them.
  bool allHadRefusal();
  void tellAll();

  // ---- Admission, in admission.cc.
  static Charter fetchCharter(Postbox& postbox, const SocketAddress& member, const Deadline& deadline);
  void setTerms(std::string terms);
  void addContacts(std::span<const Contact> contacts);
  // Those that are out and ask to come in. It waits up to `seconds` for the ones that answer and do not ask.
  RankSet awaitKnocks(double seconds);
  // On all members, from a decision until they have set themselves up; then with nothing.
  void expect(const std::optional<Invitation>& invitation);
  Invitation knock(const Deadline& deadline);

 private:
  using Time = Judge::Time;
  using Seconds = Judge::Seconds;
  using Lock = std::unique_lock<std::mutex>;

  struct Report {
    uint64_t epoch;
    uint64_t sequence;
    uint64_t rejects;  // the addressee's epoch, if that is another
    uint64_t refusals;
    uint32_t asks;
    uint32_t prevails;  // it answers a rejection
    RankSet out;
    RankSet evicted;
    Standing standing;
    Vote vote;
    Vote decision;
  };
  struct Peer {
    SocketAddress address;
    uint64_t sequence = 0;
    uint64_t refusals = 0;
    Time answeredAt{};
    Time knockedAt{};
    SocketAddress knocker;
  };

  static constexpr Seconds kPresence{0.3};  // for which a knock or an answer shows that its sender is there

  static Time now() { return std::chrono::steady_clock::now(); }
  [[nodiscard]] Seconds period() const;
  [[nodiscard]] RankSet outNow() const { return all_ & (~members_ | evicted_ | gone_); }
  [[nodiscard]] RankSet fellows() const { return (all_ & ~outNow()).reset(rank_); }

  void run();
  Time notePause();
  void look(Time time);
  Judge::Look readWaits(Time time);
  void boundWait(Time time);
  void evict(const RankSet& ranks, const char* reason = nullptr);
  void advanceRound();

  Report report();
  void send(const SocketAddress& to, const Report& report) const;
  void tell(const RankSet& peers, bool asks);
  void receive(const Postbox::Letter& letter);
  void hear(const Postbox::Letter& letter, const Report& theirs);
  void hearOtherEpoch(const Postbox::Letter& letter, const Report& theirs);
  [[nodiscard]] RankSet sideOf(int peer, const Report& theirs) const;
  bool withstands(int peer, const Report& theirs);

  void hearAtDoor(const Postbox::Letter& letter);
  void learn(std::span<const Contact> contacts);
  [[nodiscard]] std::string charter() const;

  Postbox postbox_;
  const int rank_;
  const int ranks_;
  const RankSet all_;
  const bool masking_;
  status::Status& status_;

  mutable std::mutex mutex_;
  std::condition_variable news_;
  std::function<void()> onEviction_;
  uint64_t epoch_ = 0;  // 0: none
  uint64_t sequence_ = 0;
  RankSet members_;
  RankSet evicted_;
  RankSet gone_;
  RankSet untold_;  // out, and perhaps going on by themselves
  std::vector<Peer> peers_;
  Judge judge_;
  Rounds rounds_;
  std::optional<Report> farewell_;  // the last of the epoch before, for those that still need its decision

  Time lookedAt_;
  Time askedAt_{};
  Time toldAt_{};
  Time roundBegan_{};
  std::optional<int> overduePeer_;  // at the last look
  Time overdueAt_{};
  Time overdueSince_{};

  std::string terms_;
  bool awaitsKnocks_ = false;
  bool knocks_ = false;
  uint64_t answered_ = 0;                 // the epoch of the last invitation that this rank has taken
  std::optional<Invitation> invitation_;  // to give, or while it knocks the one that has come

  Descriptor bell_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace epccl::health
