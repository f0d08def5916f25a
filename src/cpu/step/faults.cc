#include "cpu/step/faults.h"

namespace epccl::cpu {

void Faults::report(const FoundFault& fault) {
  if (!fault.found() || reported_) return;
  reported_ = true;
  Fault& kept = call_.peers.status->recoverable;
  if (std::atomic_ref(kept.kind).load() == FaultKind::kNone)
    write(kept, fault.kind, call_.peers.rank, fault.a, fault.b);
}

void Faults::giveUp(FaultKind kind, int peer, int64_t a, int64_t b) const {
  if (std::atomic_ref(call_.state().failed).exchange(1) == 0)
    write(call_.peers.status->final, kind, peer, a, b);
  throw GaveUp{};
}

void Faults::stopIfFailed() const {
  if (std::atomic_ref(call_.state().failed).load() != 0 ||
      std::atomic_ref(call_.peers.status->aborted).load() != 0)
    throw GaveUp{};
}

void Faults::write(Fault& fault, FaultKind kind, int peer, int64_t a, int64_t b) const {
  fault.peer = peer;
  fault.operation = call_.common.named();
  fault.step = call_.step;
  fault.a = a;
  fault.b = b;
  std::atomic_ref(fault.kind).store(kind, std::memory_order_release);
}

}  // namespace epccl::cpu
