#pragma once

#include <memory>

#include "net/interface/device.h"

// One-sided communication, as NCCL's device API wants it. Unlike the library's (net/interface/rma.h) it has
// any number of regions, keeps order, and can read and add.
namespace epccl::plugin {

struct Place {
  uint64_t address;
  uint32_t key;
};

struct Usage {
  bool isOrdered;      // An add to this memory must not overtake a put on its way from the NIC to the GPU.
  bool isOnlyAddedTo;  // Nothing else writes it.
};

struct Operation {
  enum class Kind : uint32_t {
    kPut = 1,
    kGet,
    kAdd,   // To a 64-bit word, once the earlier puts to that peer can be seen.
    kFlush  // Makes what finished gets have written at `remote`, a place of this rank, visible to the GPU.
  };

  Kind kind;
  Place local;
  Place remote;
  uint64_t amount;       // Bytes, or what to add.
  uint32_t* unfinished;  // Decremented when it is done. For a put that frees the source.
};

// A transport's connections from one rank of a team to all, itself included. It serves one thread at a time,
// never waits for a peer, and is of no use once it has thrown from progress().
class Carrier {
 public:
  Carrier() = default;
  Carrier(const Carrier&) = delete;
  Carrier& operator=(const Carrier&) = delete;
  virtual ~Carrier() = default;

  // Peers may use it while the result lives, which the carrier must outlive.
  virtual std::shared_ptr<const net::Region> expose(const net::Memory& memory, Usage usage) = 0;

  // It only queues, and never declines.
  virtual void post(int peer, const Operation& operation) = 0;
  virtual void progress() = 0;
};

}  // namespace epccl::plugin
