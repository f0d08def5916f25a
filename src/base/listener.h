#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>

#include "base/socket.h"

namespace epccl {

// A shared secret, made with randomValue<Token>(). It keeps strangers out; it does not encrypt.
using Token = std::array<uint8_t, 16>;
bool sameToken(const Token& a, const Token& b);  // takes the same time wherever they differ

// What a peer needs to be admitted by a Listener. Its 44 bytes may be copied into ids and handles.
struct ListenHandle {
  SocketAddress address;
  Token token{};
};

// Admits only connections whose first bytes are the token. Wrong, closed and silent ones are dropped without
// delaying the others.
class Listener {
 public:
  static constexpr size_t kMostUnproven = 256;

  // Listens on `address` (port 0: any), with a fresh token unless given one.
  explicit Listener(const SocketAddress& address);
  Listener(const SocketAddress& address, const Token& token, double patienceSeconds = 60);

  [[nodiscard]] ListenHandle listenHandle() const { return {socket_.address(), token_}; }

  // The next admitted connection, with the token consumed. tryAccept never waits.
  std::optional<Socket> tryAccept();
  Socket accept(const Deadline& deadline);

  // Readable whenever tryAccept has work, for callers with a poll() loop of their own.
  [[nodiscard]] int fd() const { return events_.get(); }

 private:
  struct Caller {
    Socket socket;
    Deadline patience;
    Token presented{};
    size_t received = 0;
  };
  enum class Verdict { kUndecided, kAdmit, kDrop };

  Verdict examine(Caller& caller) const;
  void watch(int fd) const;
  Socket dismiss(size_t index);

  ListeningSocket socket_;
  Token token_;
  double patienceSeconds_;
  Descriptor events_;
  std::deque<Caller> unproven_;
};

// Connects to a Listener and presents the token, without ever waiting.
class Dialer {
 public:
  explicit Dialer(const ListenHandle& listenHandle);

  // The connection, once the token has been sent; the dialer is then spent.
  std::optional<Socket> tryFinish();

 private:
  Socket socket_;
  Token token_;
  size_t sent_ = 0;
};

// The same, waiting.
Socket dial(const ListenHandle& listenHandle, const Deadline& deadline);

}  // namespace epccl
