#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "base/error.h"
#include "net/interface/marks.h"
#include "net/interface/rma.h"
#include "net/ofi/messages.h"
#include "net/ofi/port.h"

namespace epccl::net::ofi {

// How a put's receiver learns its tag and its sender.
enum class Notice {
  kWideData,       // From 64 bits of completion data.
  kDataAndSource,  // From 32 bits and the completion's address, as on EFA.
  kMessage,        // From a message that is sent once the write has been delivered, as on Slingshot.
};
Notice noticeOf(const fi_info& nic);

// What each end tells the other.
struct Description {
  Port::Name name;
  std::array<char, 64> provider;
  uint64_t secret;
  uint64_t address;
  uint64_t key;
};

// The sending half of an endpoint. Nothing is handed to the provider but in issue(), and what it refuses
// there stays queued.
class Sender {
 public:
  struct Buffer {
    Fragment* fragment;
    void* descriptor;
  };
  // The context of an operation. It outlives its connection, since a provider may never give it back.
  struct Operation {
    fi_context2 context;  // First, and the provider's.
    int peer;
    uint32_t tag;      // Of a write.
    Buffer buffer;     // Of a send.
    uint32_t* ofMark;  // Its count among the marks, while it is in flight to a connected peer.
  };

  // It must outlive its port, which may use its buffers and contexts. `memory` is the source of puts.
  Sender(Notice notice, int rank, int ranks);
  void open(Port& port, void* memory, void* descriptor);

  void connect(int peer, fi_addr_t address, const Description& theirs);
  // Drops what is queued, and forgets what is in flight.
  void disconnect(int peer);
  [[nodiscard]] bool isConnected(int peer) const { return lines_[peer].isConnected; }

  // False while too many are in flight.
  bool put(int peer, const Put& put);
  void sendControl(int peer, std::string_view message);

  // Says whether the provider took anything. It calls `failed(peer, error)` where a post fails for good.
  bool issue(const std::function<void(int, const Error&)>& failed);
  void complete(Operation& operation);

  [[nodiscard]] bool drained() const { return unfinished_ == 0; }
  [[nodiscard]] bool drainedFor(int peer) const { return lines_[peer].unfinished == 0; }
  uint64_t mark() { return marks_.mark(); }
  [[nodiscard]] bool drainedUpTo(uint64_t mark) const { return marks_.isPassed(mark); }

 private:
  struct Write {
    Put put;
    uint32_t* ofMark;
  };
  struct Message {
    FragmentHeader::Kind kind;
    uint32_t* ofMark;
    std::string bytes;
  };
  struct Line {
    bool isConnected = false;
    bool isListed = false;
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    uint64_t secret = 0;
    uint64_t memoryAddress = 0;
    uint64_t key = 0;
    std::deque<Write> puts;
    std::deque<Message> messages;
    uint32_t messagesSent = 0;
    uint32_t sentOfFirst = 0;
    uint32_t writes = 0;  // Queued or in flight.
    uint32_t sends = 0;   // In flight.
    uint32_t unfinished = 0;
  };

  void add(int peer, int unfinished);
  Operation& spareOperation();
  Buffer spareBuffer();
  bool issueFragment(int peer);
  bool issueWrite(int peer);

  Port* port_ = nullptr;
  Notice notice_;
  int rank_;
  char* memory_ = nullptr;
  void* descriptor_ = nullptr;
  std::vector<Line> lines_;  // By rank.
  std::vector<int> listed_;  // Peers with something queued.
  size_t unfinished_ = 0;
  Marks marks_;

  std::deque<Operation> operations_;
  std::vector<Operation*> spareOperations_;
  std::vector<std::vector<Fragment>> fragments_;
  std::vector<Buffer> spareBuffers_;
};

}  // namespace epccl::net::ofi
