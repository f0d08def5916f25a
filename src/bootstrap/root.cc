#include "bootstrap/root.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "base/rank_list.h"
#include "bootstrap/descriptor_limit.h"
#include "bootstrap/frames.h"

namespace epccl::bootstrap {
namespace {

constexpr double kLongestLingerSeconds = 30;

struct RejectedCall {
  double retrySeconds;
  std::string reason;
  std::optional<Deadline> deadline;  // from when a peer waits
};

struct Member {
  Socket socket;  // closed once it has left
  FrameReader reader;
  std::optional<int> rank;  // once admitted; in range unless the bootstrap has failed
  bool inThisProcess = false;
  std::optional<std::string> part;
  std::optional<RejectedCall> rejected;  // until its next part
  int rejections = 0;                    // since the last answer
};

bool isInRange(const Join& join) {
  return join.rank >= 0 && join.rank < join.ranks && join.ranks <= EPCCL_MAX_RANKS;
}

class RootServer {
 public:
  RootServer(Listener listener, int wake, const std::atomic<bool>& stop)
      : listener_(std::move(listener)), wake_(wake), stop_(stop) {}

  void run() {
    try {
      while (!stop_ && !over()) serve();
    } catch (const std::exception& error) {
      failAll({ncclSystemError, std::string("the bootstrap failed: ") + error.what()});
    }
  }

 private:
  // After a failure it lingers, so that ranks which are still on their way learn the reason.
  [[nodiscard]] bool over() const {
    return linger_ && members_.empty() && ((expected_ > 0 && arrivals_ >= expected_) || linger_->expired());
  }

  void serve() {
    std::vector<pollfd> watched;
    for (const Member& member : members_) watched.push_back({member.socket.fd(), POLLIN, 0});
    watched.push_back({listener_.fd(), POLLIN, 0});
    watched.push_back({wake_, POLLIN, 0});
    const Deadline* due = linger_ && members_.empty() ? &*linger_ : awaitRetries();
    const int timeout = due != nullptr ? due->pollMilliseconds() : -1;
    if (poll(watched.data(), watched.size(), timeout) < 0 && errno != EINTR) failErrno("poll");

    for (size_t index = 0; index < members_.size(); ++index) {
      if (watched[index].revents != 0) listenTo(members_[index]);
    }
    std::erase_if(members_, [](const Member& member) { return !member.socket; });
    while (std::optional<Socket> socket = listener_.tryAccept()) members_.push_back({std::move(*socket)});
  }

  // Fails a round that has waited too long for a rejected call to be repeated. Null unless one still waits.
  const Deadline* awaitRetries() {
    const Deadline* running = nullptr;
    for (Member& member : members_) {
      if (!member.rejected || parts_ == 0 || failure_) continue;
      // If all have had that call rejected, then the others are in their next.
      const auto hadAsMany = [&](const Member& other) { return other.rejections == member.rejections; };
      if (std::ranges::count_if(members_, hadAsMany) == first_.ranks) continue;
      auto& [seconds, reason, deadline] = *member.rejected;
      if (!deadline) deadline = Deadline::after(seconds);
      running = &*deadline;
      if (!deadline->expired()) continue;
      failAll({ncclRemoteError,
               fmt::format("rank {} did not repeat its refused call within {} s (EPCCL_RETRY_TIMEOUT): {}",
                           *member.rank, seconds, reason)});
    }
    return running;
  }

  void listenTo(Member& member) {
    try {
      while (std::optional<Frame> frame = member.reader.tryRead(member.socket)) handle(member, *frame);
    } catch (const Error&) {
      member.socket = {};
      if (member.rank) {
        failAll({ncclRemoteError, fmt::format("rank {} is gone: it left the bootstrap", *member.rank)});
      }
    }
  }

  void handle(Member& member, Frame& frame) {
    std::string_view body = frame.body;
    if (frame.kind == FrameKind::kJoin) return admit(member, take<Join>(body));
    if (!member.rank || failure_) return;
    if (frame.kind == FrameKind::kQuit) {
      failAll({ncclRemoteError, fmt::format("rank {} failed: {}", *member.rank, body)});
    } else if (frame.kind == FrameKind::kGiveUp && member.part) {  // else its answer is on the way
      failAll({ncclRemoteError,
               fmt::format("rank {} gave up waiting for {}: {}", *member.rank, listRanks(missing()), body)});
    } else if (frame.kind == FrameKind::kRejection && !member.part) {
      const auto seconds = take<double>(body);
      member.rejected = {seconds, std::string(body)};
      ++member.rejections;
    } else if (frame.kind == FrameKind::kPart && !member.part) {
      member.rejected.reset();
      member.part = std::move(frame.body);
      if (++parts_ == first_.ranks) answer();
    }
  }

  [[nodiscard]] std::optional<std::string> objection(const Join& join) const {
    if (join.version != first_.version) {
      return fmt::format("ranks disagree on the epccl version: rank {} has {}, rank {} has {}", first_.rank,
                         first_.version.toString(), join.rank, join.version.toString());
    }
    if (join.ranks != first_.ranks) {
      return fmt::format("ranks disagree on nranks: rank {} has {}, rank {} has {}", first_.rank,
                         first_.ranks, join.rank, join.ranks);
    }
    if (!isInRange(join))
      return fmt::format("a caller joined as rank {} of {}, which cannot be", join.rank, join.ranks);
    if (std::ranges::any_of(members_, [&](const Member& member) { return member.rank == join.rank; })) {
      return fmt::format("duplicate rank: two callers joined as rank {}", join.rank);
    }
    return std::nullopt;
  }

  void admit(Member& member, const Join& join) {
    if (arrivals_++ == 0) first_ = join;
    if (isInRange(join)) expected_ = std::max(expected_, join.ranks);
    allowDescriptorsFor(expected_);
    const std::optional<std::string> objected = objection(join);
    if (objected && answered_) return tell(member, {ncclInvalidUsage, *objected});  // the others go on
    member.rank = join.rank;
    member.inThisProcess = join.process == getpid();
    if (failure_) return tell(member, *failure_);
    if (objected) failAll({ncclInvalidUsage, *objected});
  }

  [[nodiscard]] std::vector<const Member*> contributors() const {
    std::vector<const Member*> byRank(first_.ranks);
    for (const Member& member : members_) {
      if (member.part) byRank[*member.rank] = &member;
    }
    return byRank;
  }

  [[nodiscard]] std::vector<int> missing() const {
    const std::vector<const Member*> byRank = contributors();
    std::vector<int> ranks;
    for (int rank = 0; rank < first_.ranks; ++rank) {
      if (byRank[rank] == nullptr) ranks.push_back(rank);
    }
    return ranks;
  }

  void answer() {
    std::string body;
    for (const Member* member : contributors()) {
      body.append(toBytes(static_cast<uint32_t>(member->part->size()))).append(*member->part);
    }
    for (Member& member : members_) {
      member.part.reset();
      member.rejections = 0;
    }
    parts_ = 0;
    answered_ = true;
    broadcast(FrameKind::kAnswer, body);
  }

  static std::string encode(const Error& error) { return toBytes<int32_t>(error.code()) + error.what(); }
  void tell(const Member& member, const Error& error) const {
    send(member, FrameKind::kFailure, encode(error));
  }

  void failAll(const Error& error) {
    if (failure_) return;
    failure_ = error;
    linger_ = Deadline::after(std::min(first_.timeoutSeconds, kLongestLingerSeconds));
    broadcast(FrameKind::kFailure, encode(error));
  }

  // Ranks of this process hear last, because they may end it as soon as they have heard.
  void broadcast(FrameKind kind, std::string_view body) const {
    for (const bool local : {false, true}) {
      for (const Member& member : members_) {
        if (member.socket && member.rank && member.inThisProcess == local) send(member, kind, body);
      }
    }
  }

  void send(const Member& member, FrameKind kind, std::string_view body) const {
    try {
      sendFrame(member.socket, kind, body, Deadline::after(first_.timeoutSeconds, &stop_));
    } catch (const Error& error) {
      logTrace("bootstrap root: {}", error.what());
      shutdown(member.socket.fd(), SHUT_RDWR);  // the next read finds it gone
    }
  }

  Listener listener_;
  int wake_;
  const std::atomic<bool>& stop_;
  std::vector<Member> members_;
  Join first_;
  int arrivals_ = 0;
  int expected_ = 0;  // until a caller has made sense
  int parts_ = 0;
  bool answered_ = false;
  std::optional<Error> failure_;
  std::optional<Deadline> linger_;
};

}  // namespace

BootstrapRoot::BootstrapRoot(const SocketAddress& address) : wake_(eventfd(0, EFD_CLOEXEC)) {
  if (!wake_) failErrno("cannot create an eventfd (the limit is `ulimit -n`)");
  Listener listener(address);
  listenHandle_ = listener.listenHandle();
  thread_ = std::thread([this, listener = std::move(listener)]() mutable {
    RootServer(std::move(listener), wake_.get(), stop_).run();
    ended_ = true;
  });
}

BootstrapRoot::~BootstrapRoot() {
  stop_ = true;
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

}  // namespace epccl::bootstrap
