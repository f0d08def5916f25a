#pragma once

#include <list>
#include <optional>

#include "base/listener.h"
#include "plugin/interface/connection.h"

// Makes connections without ever waiting: poll each end until it yields one. After the token,
//
//   sender                        receiver
//   hello with its details     ->
//                              <- hello with its details, or a refusal
//   tests the paths; "ready"   ->
//
namespace epccl::plugin {

// How long either end waits for the other to begin. NCCL connects at a pair's first message, and its own
// transports wait for a rank that is late, as one is that writes a checkpoint. So there is no limit unless
// EPCCL_TIMEOUT is set.
double patienceSeconds();

struct Hello {
  static constexpr uint64_t kMagic = 0x74656e6c63637065;  // "epcclnet"
  static constexpr uint32_t kVersion = 3;  // Raise it with any change to Details or to either wire.

  uint64_t magic = kMagic;
  uint32_t version = kVersion;
  Transport transport{};
  std::array<char, 371> refusal{};
  Details details{};
};

class Connector {
 public:
  Connector(Device& device, const ListenHandle& listenHandle, const Options& options = {});

  // Null until the connection is made; the connector is then spent.
  std::unique_ptr<Sender> poll();

 private:
  enum class Step { kDial, kSendHello, kHear, kTestPaths, kConfirm };
  bool tryStep();

  std::unique_ptr<Sender> sender_;
  Dialer dialer_;
  Deadline deadline_;
  Socket socket_;
  Step step_ = Step::kDial;
  Hello hello_;
  size_t moved_ = 0;
};

class Acceptor {
 public:
  explicit Acceptor(Device& device, const Options& options = {});

  [[nodiscard]] ListenHandle listenHandle() const { return listener_.listenHandle(); }

  // The next connection, or null. Any number of senders may use the listen handle.
  std::unique_ptr<Receiver> poll();

 private:
  enum class Step { kHear, kSendHello, kAwaitReady, kDone, kStranger };
  struct Caller {
    Socket socket;
    Step step = Step::kHear;
    Hello hello;
    size_t moved = 0;
    std::unique_ptr<Receiver> receiver;
  };

  bool tryStep(Caller& caller);
  bool hear(Caller& caller);
  void answer(Caller& caller);

  std::shared_ptr<Device> device_;
  Options options_;
  Listener listener_;
  std::list<Caller> callers_;
  std::optional<Deadline> deadline_;
};

}  // namespace epccl::plugin
