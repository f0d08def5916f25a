#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>

#include <thread>

#include "base/helpers.h"
#include "base/listener.h"
#include "base/random.h"
#include "base/shared_library.h"

namespace {
thread_local int lostConnections = 0;  // so many more attempts seem to find no route
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names
extern "C" int __real_getsockopt(int fd, int level, int option, void* value, socklen_t* bytes);
extern "C" int __wrap_getsockopt(int fd, int level, int option, void* value, socklen_t* bytes) {
  if (option != SO_ERROR || lostConnections == 0) return __real_getsockopt(fd, level, option, value, bytes);
  *static_cast<int*>(value) = --lostConnections % 2 == 0 ? EHOSTUNREACH : ETIMEDOUT;
  return 0;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace epccl {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Deadline soon() { return Deadline::after(30); }

void expectDropped(const Socket& caller) {
  char byte = 0;
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { caller.receiveAll(&byte, 1, soon()); }),
              testing::Not(HasSubstr("timed out")));
}

TEST(Error, AddsErrnosText) {
  errno = ENOENT;
  EXPECT_EQ(errorFrom(ncclSystemError, [] { failErrno("open {}", "x"); }),
            "open x: No such file or directory");
}

TEST(Descriptor, ClosesOnceThroughMoves) {
  Descriptor first(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const int fd = first.get();
  Descriptor second;
  second = std::move(first);
  first = Descriptor();
  EXPECT_NE(fcntl(fd, F_GETFD), -1);
  second.reset();
  EXPECT_EQ(fcntl(fd, F_GETFD), -1);
}

TEST(SharedLibrary, BindsOrSaysWhatIsMissing) {
  std::string why;
  EXPECT_FALSE(SharedLibrary::load("libno-such-library.so", &why));
  EXPECT_THAT(why, HasSubstr("libno-such-library.so"));
  EXPECT_FALSE(SharedLibrary::alreadyLoaded("libBrokenLocale.so.1"));
  EXPECT_TRUE(SharedLibrary::load("libBrokenLocale.so.1"));
  EXPECT_TRUE(SharedLibrary::alreadyLoaded("libBrokenLocale.so.1"));

  const SharedLibrary libc = SharedLibrary::alreadyLoaded("libc.so.6").value();
  pid_t (*function)() = nullptr;
  libc.bind(function, "getpid");
  EXPECT_EQ(function(), getpid());
  EXPECT_THAT(errorFrom(ncclSystemError, [&] { libc.bind(function, "nothing"); }),
              HasSubstr("libc.so.6 lacks nothing"));
}

TEST(Interfaces, FollowTheSetting) {
  const ScopedVariable name("EPCCL_SOCKET_IFNAME", "=lo");
  ASSERT_EQ(socketInterfaces().size(), 1U);
  EXPECT_EQ(socketInterfaces()[0].address.toString(), "127.0.0.1:0");
  name.set("=l");
  EXPECT_THAT(errorFrom(ncclInvalidArgument, socketInterfaces), HasSubstr("EPCCL_SOCKET_IFNAME==l"));
}

TEST(Deadline, TakesAnyNumber) {
  using Limits = std::numeric_limits<double>;
  for (const double past : {0.0, -1.0, -Limits::infinity(), Limits::quiet_NaN()})
    EXPECT_TRUE(Deadline::after(past).expired());
  for (const double far : {1e18, Limits::max(), Limits::infinity()})
    EXPECT_FALSE(Deadline::after(far).expired());
}

class Sockets : public testing::Test {
 protected:
  Listener listener_{SocketAddress::loopback()};
  Socket client_ = dial(listener_.listenHandle(), soon());
  Socket server_ = listener_.accept(soon());
};

TEST_F(Sockets, MoveMoreThanTheirBuffersHold) {
  std::vector<char> sent(16 << 20);
  fillRandom(sent.data(), sent.size());
  std::vector<char> received(sent.size());
  std::thread sender([&] { client_.sendAll(sent.data(), sent.size(), soon()); });
  server_.receiveAll(received.data(), received.size(), soon());
  sender.join();
  EXPECT_TRUE(received == sent);
}

TEST_F(Sockets, CloseOnExec) {
  for (const int fd : {client_.fd(), server_.fd(), listener_.fd()}) EXPECT_EQ(fcntl(fd, F_GETFD), FD_CLOEXEC);
}

TEST(ForkedChild, KeepsNoSocketOpen) {
  std::optional<Listener> listener(SocketAddress::loopback());
  const ListenHandle listenHandle = listener->listenHandle();
  std::array<Socket, 2> dialled{dial(listenHandle, soon()), dial(listenHandle, soon())};
  std::array<Socket, 2> accepted{listener->accept(soon()), listener->accept(soon())};
  std::array<int, 2> wire{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, wire.data()), 0);
  char byte = 0;
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  close(wire[child == 0 ? 0 : 1]);
  if (child == 0) {
    // Its copies of the owners may yet close their numbers, so those must not have become free.
    const bool taken =
        fcntl(dialled[0].fd(), F_GETFD) == FD_CLOEXEC && fcntl(accepted[1].fd(), F_GETFD) == FD_CLOEXEC;
    _exit(write(wire[1], &byte, 1) == 1 && read(wire[1], &byte, 1) == 0 && taken ? 0 : 1);
  }
  EXPECT_EQ(read(wire[0], &byte, 1), 1);
  dialled[0].sendAll(&byte, 1, soon());
  accepted[0].receiveAll(&byte, 1, soon());
  EXPECT_FALSE(accepted[0].closedByPeer());
  dialled[0] = Socket();
  accepted[1] = Socket();
  listener.reset();
  expectDropped(accepted[0]);
  expectDropped(dialled[1]);
  EXPECT_TRUE(accepted[0].closedByPeer());
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { dial(listenHandle, soon()); }), HasSubstr("refused"));
  close(wire[0]);
  int status = -1;
  EXPECT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST_F(Sockets, ReportAClosedPeerWithoutASignal) {
  server_ = Socket();
  const std::vector<char> data(16 << 20);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT(errorFrom(ncclRemoteError, [&] { client_.sendAll(data.data(), data.size(), soon()); }),
                HasSubstr(client_.peer().toString()));
  }
}

TEST_F(Sockets, StopWaitingAtTheDeadlineOrAnAbort) {
  char byte = 0;
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { client_.receiveAll(&byte, 1, Deadline::after(0.01)); }),
              HasSubstr("timed out after 0.01 s while waiting for 127.0.0.1"));
  std::atomic<bool> abort = false;
  std::thread other([&] { abort = true; });
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { listener_.accept(Deadline::after(1e30, &abort)); }),
              HasSubstr("aborted"));
  other.join();
}

TEST(Listener, DropsWrongTokensAndAdmitsASlowRightOne) {
  Listener listener(SocketAddress::loopback());
  const ListenHandle right = listener.listenHandle();
  EXPECT_NE(right.token, Listener(SocketAddress::loopback()).listenHandle().token);
  for (size_t byte = 0; byte < sizeof(Token); ++byte) {
    ListenHandle wrong = right;
    wrong.token[byte] ^= 1U;
    const Socket stranger = dial(wrong, soon());
    errorFrom(ncclRemoteError, [&] { listener.accept(Deadline::after(0.01)); });
    expectDropped(stranger);
  }
  const Socket slow = Socket::connect(right.address, soon());
  for (const uint8_t byte : right.token) {
    ASSERT_FALSE(listener.tryAccept());
    slow.sendAll(&byte, 1, soon());
  }
  EXPECT_TRUE(soon().waitFor(listener.fd(), POLLIN));
  EXPECT_TRUE(listener.tryAccept());
}

TEST(Listener, KeepsOnlySoManySilentCallers) {
  Listener listener(SocketAddress::loopback());
  std::vector<Socket> silent;
  for (size_t i = 0; i < Listener::kMostUnproven + 10; ++i) {
    silent.push_back(Socket::connect(listener.listenHandle().address, soon()));
    if (i % 64 == 0) listener.tryAccept();
  }
  const Socket real = dial(listener.listenHandle(), soon());
  EXPECT_TRUE(listener.accept(soon()));
  for (size_t i = 0; i < 10; ++i) expectDropped(silent[i]);
}

TEST(Listener, DropsASilentCallerInTime) {
  Listener listener(SocketAddress::loopback(), randomValue<Token>(), 0);
  const Socket silent = Socket::connect(listener.listenHandle().address, soon());
  errorFrom(ncclRemoteError, [&] { listener.accept(Deadline::after(0.05)); });
  expectDropped(silent);
}

TEST(Dialer, SaysWhoRefused) {
  // A port that is ours, and that nobody listens on.
  const Descriptor bound(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* raw = reinterpret_cast<sockaddr*>(&storage);
  socklen_t bytes = sizeof storage;
  ASSERT_EQ(bind(bound.get(), SocketAddress::loopback().raw(), SocketAddress::loopback().rawBytes()), 0);
  ASSERT_EQ(getsockname(bound.get(), raw, &bytes), 0);
  const SocketAddress address(raw);
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { dial({address}, soon()); }),
              AllOf(HasSubstr(address.toString()), HasSubstr("refused")));
  errorFrom(ncclInvalidArgument, [] { Dialer dialer({}); });
}

TEST(Socket, TriesAgainAFewTimesWhereAHostDoesNotAnswer) {
  const ListeningSocket listener(SocketAddress::loopback());
  lostConnections = 5;
  EXPECT_TRUE(Socket::connect(listener.address(), Deadline::after(60)).connected());
  lostConnections = 6;
  EXPECT_THAT(errorFrom(ncclRemoteError, [&] { Socket::connect(listener.address(), Deadline::after(60)); }),
              testing::HasSubstr("No route to host"));
}

}  // namespace
}  // namespace epccl
