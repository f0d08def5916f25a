#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

// One-sided communication (RMA) between ranks that have agreed in advance where data belongs. This is all
// that the library asks of a network.
//
// A put copies bytes from this rank's block of memory into a peer's, which is not asked, and which is given
// the put's tag once it can read them. A control message is short, and needs no place agreed. Each arrives
// exactly once, but in any order, so a receiver counts what it has. Nothing that arrives waits for its
// receiver, so no traffic can block other traffic. No call waits, and the work of progress() follows the busy
// connections. It serves one thread at a time.
namespace epccl::net {

constexpr uint32_t kLargestPut = 1 << 20;
constexpr size_t kLargestControlMessage = 64 << 10;

struct Put {
  size_t from;
  size_t to;
  uint32_t bytes;
  uint32_t tag;
};

class Rma {
 public:
  class Handler {
   public:
    // An Error from either ends the connection.
    virtual void onPut(int peer, uint32_t tag) = 0;
    virtual void onControl(int peer, std::string_view message) = 0;
    // Once, after all else that came from the peer, unless this end closed first.
    virtual void onClosed(int peer, const std::optional<std::string>& closeMessage,
                          const std::string& reason) = 0;

   protected:
    ~Handler() = default;
  };

  Rma() = default;
  Rma(const Rma&) = delete;
  Rma& operator=(const Rma&) = delete;
  virtual ~Rma() = default;

  [[nodiscard]] virtual std::span<const int> peers() const = 0;

  // These only queue, for the next progress(), and do nothing once the connection has ended. A put is refused
  // while too much is in flight; try again once progress() has found something. Its source must stay as it is
  // until the peer has it, or until drained().
  [[nodiscard]] virtual bool put(int peer, const Put& put) = 0;
  // It does not wait behind the puts that are queued.
  virtual void sendControl(int peer, std::string_view message) = 0;
  // A hint that a put to the peer is a few microseconds away. What is queued may wait a moment for it.
  virtual void expectPut(int /*peer*/) {}

  // Sends and receives what it can, and says whether that was anything.
  virtual bool progress(Handler& handler) = 0;
  // Whether everything queued has left, or never will.
  [[nodiscard]] virtual bool drained() const = 0;
  [[nodiscard]] virtual bool drainedFor(int peer) const = 0;
  // The same for what was queued before a mark, whatever has been since. Marks count from 0. A transport that
  // waits for no acknowledgement need not tell the two apart.
  [[nodiscard]] virtual uint64_t mark() { return 0; }
  [[nodiscard]] virtual bool drainedUpTo(uint64_t /*mark*/) const { return drained(); }
  // What to poll() for input in order to sleep, after one more progress() that finds nothing. It is always
  // the same descriptor. Some failures do not wake it, so sleep a fraction of a second at most.
  virtual int prepareToSleep() = 0;

  // Drops what is queued, and tells the peer `closeMessage`. From now on the peer cannot write here, provided
  // that the endpoint was told that it evicts.
  virtual void close(int peer, std::string_view closeMessage) = 0;
  // Whether a close message has yet to leave.
  [[nodiscard]] virtual bool closing() const = 0;
};

}  // namespace epccl::net
