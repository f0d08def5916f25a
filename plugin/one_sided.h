#pragma once

#include <deque>
#include <list>
#include <mutex>

#include "plugin/interface/carrier.h"
#include "plugin/interface/connection.h"
#include "plugin/interface/team.h"

namespace epccl::plugin {

// A one-sided communicator: it checks each request against the windows that it names, and hands it to the
// transport. NCCL registers on one thread while it posts on another.
class OneSided {
 public:
  // Memory that all ranks have registered together.
  struct Window {
    struct Part {
      uint64_t address;
      uint64_t bytes;
      uint32_t key;
      uint32_t isRegistered;
    };

    std::shared_ptr<const Region> region;
    std::vector<Part> parts;  // By rank.
  };
  struct Range {
    const Window* window;
    uint64_t offset;
  };
  struct Signal {
    Range word;
    uint64_t amount;
  };
  struct Request {
    uint32_t unfinished;
    uint64_t testedIn;  // That round.
  };

  // These two are collective.
  OneSided(Device& device, Listener& listener, std::vector<ListenHandle> handles, int rank);
  Window* addWindow(const Memory& memory, Usage usage);
  void removeWindow(const Window* window);

  // Without bytes, the ranges are not looked at.
  Request* put(int64_t rank, Range from, Range to, uint64_t bytes, const std::optional<Signal>& signal);
  Request* get(int64_t rank, Range from, Range to, uint64_t bytes);
  // Of what finished gets have written. Null if nothing is needed.
  Request* flush();

  // True once, when the request is done. Throws if the communicator has failed first.
  bool test(Request& request);
  // Throws when the communicator fails, but only once, since NCCL goes on calling it.
  void progress();
  [[nodiscard]] bool hasFailed() const { return hasFailed_; }

 private:
  [[nodiscard]] Place placeOf(int64_t rank, Range range, uint64_t bytes, bool isLocal) const;
  [[nodiscard]] int checkedRank(int64_t peer) const;
  Request* post(int peer, std::span<Operation> operations);
  void advance();

  std::mutex mutex_;  // Of all but the team.
  Team team_;
  std::deque<Request> requests_;
  std::vector<Request*> spareRequests_;
  std::unique_ptr<Carrier> carrier_;
  std::list<Window> windows_;
  const Window* lastGotten_ = nullptr;  // Into.
  uint64_t round_ = 1;                  // Counts the carrier's progress.
  Deadline nextCheck_ = Deadline::after(0);
  std::exception_ptr failure_;
  std::atomic<bool> hasFailed_ = false;
};

}  // namespace epccl::plugin
