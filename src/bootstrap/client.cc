#include "bootstrap/client.h"

#include <poll.h>

#include <array>

#include "base/log.h"
#include "base/settings.h"

namespace epccl::bootstrap {
namespace {

// How long the root gets to say who is missing, or to pass a failure on.
constexpr double kGraceSeconds = 1;
constexpr double kSliceSeconds = 0.05;

const char* nameOf(Purpose purpose) {
  constexpr std::array kNames{"epcclCommInitRank", "epcclMemAlloc",    "epcclCommGetNccl",
                              "epcclCommAdmit",    "epcclCommSuspend", "epcclCommResume"};
  return kNames[static_cast<uint32_t>(purpose) % kNames.size()];
}

}  // namespace

Bootstrap::Bootstrap(const ListenHandle& root, int rank, int ranks, const status::Status& status)
    : rank_(rank), ranks_(ranks), status_(status) {
  const Deadline deadline = status.deadline();
  socket_ = dial(root, deadline);
  const Join join{
      .rank = rank, .ranks = ranks, .process = getpid(), .timeoutSeconds = status.timeoutSeconds()};
  sendFrame(socket_, FrameKind::kJoin, toBytes(join), deadline);
  roster_ = Roster::ofFirst(std::clamp(ranks, 0, EPCCL_MAX_RANKS), ranks);
}

Bootstrap::Bootstrap(const ListenHandle& root, int member, Roster roster, const status::Status& status)
    : Bootstrap(root, roster.placeOf(member), roster.size(), status) {
  roster_ = std::move(roster);
}

std::optional<Frame> Bootstrap::receive(const Deadline& deadline) {
  for (;;) {
    std::optional<Frame> frame;
    try {
      frame = reader_.tryRead(socket_);
    } catch (const Error& error) {
      fail(ncclRemoteError, "{} is gone: {}",
           purpose_ == Purpose::kCreation ? "the process that made the id (or the id, if used before)"
                                          : fmt::format("rank {}", roster_.members.front()),
           error.what());
    }
    if (frame && frame->kind == FrameKind::kFailure) {
      std::string_view body = frame->body;
      const int32_t number = take<int32_t>(body);
      const auto code = number > ncclSuccess && number < ncclRemoteError ? static_cast<ncclResult_t>(number)
                                                                         : ncclRemoteError;
      throw Error(*(broken_ = Error(code, std::string(body))));
    }
    if (frame || deadline.expired()) return frame;
    pollfd watched{socket_.fd(), POLLIN, 0};
    poll(&watched, 1, deadline.pollMilliseconds());
  }
}

std::string Bootstrap::awaitAnswer(std::string_view part) {
  receive(Deadline::after(0));  // a failure that has come says more than a send that fails
  sendFrame(socket_, FrameKind::kPart, toBytes(purpose_).append(part), status_.deadline());
  // In slices, because the time-out may change meanwhile.
  const auto start = Deadline::Clock::now();
  do {
    if (std::optional<Frame> frame = receive(Deadline::after(kSliceSeconds))) return std::move(frame->body);
    status_.check();
  } while (!status_.departedPeer() &&
           Deadline::Clock::now() - start < std::chrono::duration<double>(status_.timeoutSeconds()));

  const std::optional<int> gone = status_.departedPeer();
  const std::string reason = gone ? fmt::format("rank {} is gone", *gone)
                                  : fmt::format("timed out after {} s in {} (EPCCL_TIMEOUT)",
                                                status_.timeoutSeconds(), nameOf(purpose_));
  const Deadline grace = status_.deadlineAfter(kGraceSeconds);
  sendFrame(socket_, FrameKind::kGiveUp, reason, grace);
  if (std::optional<Frame> frame = receive(grace)) return std::move(frame->body);
  status_.check();
  fail(ncclRemoteError, "{}, and the bootstrap root at {} is silent", reason, socket_.peer().toString());
}

std::vector<std::string> Bootstrap::gatherBytes(std::string_view part) {
  if (broken_) throw Error(*broken_);
  std::string answer;
  try {
    answer = awaitAnswer(part);
  } catch (const Error& error) {
    quit(error.what());
    throw;
  }
  bytesReceived_ += answer.size();
  std::vector<std::string> parts;
  std::string_view rest = answer;
  for (int peer = 0; peer < ranks_; ++peer) {
    std::string_view theirs = takeBytes(rest, take<uint32_t>(rest));
    if (const auto purpose = take<Purpose>(theirs); purpose != purpose_) {
      fail(ncclInvalidUsage, "rank {} called {}, but rank {} called {}", rank_, nameOf(purpose_), peer,
           nameOf(purpose));
    }
    parts.emplace_back(theirs);
  }
  return parts;
}

void Bootstrap::together(const std::function<void()>& step) {
  std::exception_ptr ours;
  std::string complaint;
  try {
    step();
  } catch (const std::exception& error) {
    ours = std::current_exception();
    complaint = fmt::format("rank {} failed: {}", rank_, error.what());
  }
  const std::vector<std::string> complaints = gatherBytes(complaint);
  if (ours) std::rethrow_exception(ours);
  for (const std::string& theirs : complaints) {
    if (!theirs.empty()) throw Error(ncclRemoteError, theirs);
  }
}

void Bootstrap::checkWhile(const Deadline& deadline, std::string_view doing) {
  status_.check();
  receive(Deadline::after(0));
  if (const std::optional<int> gone = status_.departedPeer()) fail(ncclRemoteError, "rank {} is gone", *gone);
  deadline.check(doing);
}

void Bootstrap::reject(std::string_view reason) {
  const std::string body =
      toBytes(settings::seconds("EPCCL_RETRY_TIMEOUT")) + fmt::format("{}: {}", nameOf(purpose_), reason);
  sendFrame(socket_, FrameKind::kRejection, body, status_.deadlineAfter(kGraceSeconds));
}

void Bootstrap::quit(std::string_view reason) noexcept {
  if (broken_) return;
  try {
    broken_ = Error(ncclRemoteError, fmt::format("an earlier call failed: {}", reason));
    const Deadline grace = status_.deadlineAfter(kGraceSeconds);  // after an abort, the watchdog tells them
    sendFrame(socket_, FrameKind::kQuit, reason, grace);
    // The root may run in this process, which may end next: its echo shows that the others have been told.
    while (receive(grace)) {
    }
  } catch (const std::exception& error) {
    logTrace("left the bootstrap: {}", error.what());
  }
}

}  // namespace epccl::bootstrap
