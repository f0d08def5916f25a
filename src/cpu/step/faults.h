// How a call tells its host what went wrong, and how it stops.
#pragma once

#include "cpu/step/peers.h"

namespace epccl::cpu {

// Ends a call. The reason is in the StatusBlock, or is the host's own.
struct GaveUp {};

class Faults {
 public:
  explicit Faults(const RunningCall& call) : call_(call) {}

  // Recoverable. Only a call's first is kept.
  void report(const FoundFault& fault);

  [[noreturn]] void giveUp(FaultKind kind, int peer, int64_t a = 0, int64_t b = 0) const;
  void stopIfFailed() const;  // this rank has given up before, or has been aborted

 private:
  void write(Fault& fault, FaultKind kind, int peer, int64_t a, int64_t b) const;

  const RunningCall& call_;
  bool reported_ = false;
};

}  // namespace epccl::cpu
