#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <deque>

#include "base/descriptor.h"
#include "net/interface/device.h"
#include "net/ofi/library.h"

namespace epccl::net::ofi {

// Memory as a provider knows it.
struct Registration {
  Owned<fid_mr> region;
  void* descriptor = nullptr;
  uint64_t key = 0;
  uint64_t address = 0;  // By which peers name its first byte.
};

// A libfabric endpoint with a domain, a completion queue and a table of addresses of its own, for one thread.
class Port {
 public:
  using Name = std::array<char, 256>;

  Port(fi_info& nic, bool reachesGpu);
  Port(const Port&) = delete;
  Port& operator=(const Port&) = delete;
  ~Port();

  [[nodiscard]] fid_ep* endpoint() const { return endpoint_.get(); }
  [[nodiscard]] fid_cq* completions() const { return completions_.get(); }
  [[nodiscard]] Name name() const;

  fi_addr_t insert(const Name& name);
  // Where a provider keeps connections, this ends the one to that peer, and any write under way on it.
  void disconnect(fi_addr_t peer);

  // The port keeps it, since a provider may use a region until its endpoint is closed.
  Registration& registerMemory(const Memory& memory, uint64_t access);

  // As Rma::prepareToSleep(). Providers work only when called, and not all can say when, so it wakes within a
  // millisecond.
  int prepareToSleep();

  // Throws unless the result of a call is 0.
  void check(ssize_t result, std::string_view what) const;

 private:
  void openCompletionQueue();

  fi_info& nic_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  Owned<fid_av> addresses_;
  Owned<fid_cq> completions_;
  std::deque<Registration> registrations_;
  Owned<fid_ep> endpoint_;
  uint64_t nextKey_;
  Descriptor timer_;
  Descriptor events_;
  bool canWait_ = false;
};

}  // namespace epccl::net::ofi
