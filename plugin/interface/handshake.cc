#include "plugin/interface/handshake.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"

namespace epccl::plugin {
namespace {

static_assert(std::endian::native == std::endian::little, "wire formats are little-endian structs");
static_assert(std::has_unique_object_representations_v<Hello>, "padding would leak memory to the peer");

constexpr char kReady = 'R';

double timeout() { return settings::seconds("EPCCL_TIMEOUT"); }

// These two resume at `moved`, and reset it when the hello is through.
bool trySend(const Socket& socket, const Hello& hello, size_t& moved) {
  moved += socket.sendSome(reinterpret_cast<const char*>(&hello) + moved, sizeof hello - moved);
  if (moved < sizeof hello) return false;
  moved = 0;
  return true;
}

bool tryReceive(const Socket& socket, Hello& hello, size_t& moved) {
  moved += socket.receiveSome(reinterpret_cast<char*>(&hello) + moved, sizeof hello - moved);
  if (moved < sizeof hello) return false;
  moved = 0;
  return true;
}

void checkAgreement(const Device& device, const Socket& socket, const Hello& theirs) {
  if (theirs.magic != Hello::kMagic || theirs.version != Hello::kVersion) {
    fail(ncclInvalidUsage, "{} speaks another version of the protocol; install the same epccl on every node",
         socket.peer().host());
  }
  if (theirs.transport != device.info().transport) {
    fail(ncclInvalidUsage,
         "this end uses {} on {} but {} uses {}; run epccl-info on both, or set EPCCL_TRANSPORT=tcp "
         "everywhere",
         nameOf(device.info().transport), device.info().name, socket.peer().host(), nameOf(theirs.transport));
  }
}

template <typename End>
std::unique_ptr<End> finish(std::unique_ptr<End> end, Socket socket) {
  end->attach(std::move(socket));
  return end;
}

}  // namespace

double patienceSeconds() { return settings::isSet("EPCCL_TIMEOUT") ? timeout() : HUGE_VAL; }

Connector::Connector(Device& device, const ListenHandle& listenHandle, const Options& options)
    : sender_(device.makeSender(listenHandle.address, options)),
      dialer_(listenHandle),
      deadline_(Deadline::after(timeout())),
      hello_{.transport = device.info().transport, .details = sender_->describe()} {}

bool Connector::tryStep() {
  switch (step_) {
    case Step::kDial:
      socket_ = dialer_.tryFinish().value_or(Socket());
      if (!socket_) return false;
      socket_.keepAlive(timeout());
      deadline_ = Deadline::after(patienceSeconds());
      return true;
    case Step::kSendHello: return trySend(socket_, hello_, moved_);
    case Step::kHear:
      if (!tryReceive(socket_, hello_, moved_)) return false;
      checkAgreement(sender_->device(), socket_, hello_);
      if (hello_.refusal[0] != 0) {
        hello_.refusal.back() = 0;
        fail(ncclRemoteError, "{} refused the connection: {}", socket_.peer().host(), hello_.refusal.data());
      }
      sender_->join(hello_.details);
      return true;
    case Step::kTestPaths: return sender_->pathsWork();
    case Step::kConfirm: return socket_.sendSome(&kReady, 1) == 1;
  }
  return false;
}

std::unique_ptr<Sender> Connector::poll() {
  while (tryStep()) {
    if (step_ == Step::kConfirm) return finish(std::move(sender_), std::move(socket_));
    step_ = static_cast<Step>(static_cast<int>(step_) + 1);
  }
  if (deadline_.expired()) deadline_.check("connecting to " + sender_->peer().toString());
  return nullptr;
}

Acceptor::Acceptor(Device& device, const Options& options)
    : device_(device.shared_from_this()), options_(options), listener_(device_->listenAddress()) {}

bool Acceptor::hear(Caller& caller) {
  bool stranger = false;
  try {
    if (!tryReceive(caller.socket, caller.hello, caller.moved)) return false;
    stranger = caller.hello.magic != Hello::kMagic;
  } catch (const Error&) {
    stranger = true;
  }
  if (stranger) {
    logWarn("dropped a connection from {} that sent no hello", caller.socket.peer().toString());
    caller.step = Step::kStranger;
  }
  return !stranger;
}

void Acceptor::answer(Caller& caller) {
  Hello reply{.transport = device_->info().transport};
  try {
    checkAgreement(*device_, caller.socket, caller.hello);
    caller.receiver = device_->makeReceiver(caller.socket.peer(), options_, caller.hello.details);
  } catch (const Error& error) {
    // Both ends should learn why. An idle socket has room for this.
    std::strncpy(reply.refusal.data(), error.what(), reply.refusal.size() - 1);
    (void)caller.socket.sendSome(&reply, sizeof reply);
    throw;
  }
  reply.details = caller.receiver->describe();
  caller.hello = reply;
}

bool Acceptor::tryStep(Caller& caller) {
  char ready = 0;
  switch (caller.step) {
    case Step::kHear:
      if (!hear(caller)) return false;
      answer(caller);
      return true;
    case Step::kSendHello: return trySend(caller.socket, caller.hello, caller.moved);
    case Step::kAwaitReady: return caller.socket.receiveSome(&ready, 1) == 1;
    default: return false;
  }
}

std::unique_ptr<Receiver> Acceptor::poll() {
  if (!deadline_) deadline_ = Deadline::after(patienceSeconds());
  if (std::optional<Socket> admitted = listener_.tryAccept()) {
    admitted->keepAlive(timeout());
    callers_.push_back({.socket = std::move(*admitted)});
  }
  for (size_t turns = callers_.size(); turns > 0; --turns) {
    // Out of the list while it runs, so that a caller that fails is gone.
    Caller caller = std::move(callers_.front());
    callers_.pop_front();
    while (tryStep(caller)) caller.step = static_cast<Step>(static_cast<int>(caller.step) + 1);
    if (caller.step == Step::kDone) {
      deadline_.reset();
      return finish(std::move(caller.receiver), std::move(caller.socket));
    }
    if (caller.step != Step::kStranger) callers_.push_back(std::move(caller));
  }
  if (deadline_->expired()) deadline_->check("waiting for a peer at " + listenHandle().address.toString());
  return nullptr;
}

}  // namespace epccl::plugin
