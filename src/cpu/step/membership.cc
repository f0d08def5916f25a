#include "cpu/step/membership.h"

namespace epccl::cpu {

// Telling a peer twice does no harm.
void Membership::evict(int peer) const {
  faults_.stopIfFailed();
  requireMember();
  peers_.maskOf(peer).store(kMaskEvicted);
  if (call_.link(peer).isRemote()) {
    call_.proxySignals(ProxyMap{peers_.map}.evict(peer)).post(0, 1);
    peers_.proxy.wake();
  } else {
    // An exchange, unlike a store, keeps later writes to the rings after it.
    std::atomic_ref(peers_.stateOf(peer).evictedBy).exchange(1 + peers_.rank);
  }
}

void Membership::leaveOut(int peer) {
  evict(peer);
  absent_.resize(peers_.map.ranks);
  absent_[peer] = true;
}

void Membership::lose(int peer) {
  evict(peer);
  // An all-to-all has no `incomplete`.
  if (call_.common.operation() == Operation::kAllToAllv) faults_.report({FaultKind::kRowsLost, peer});
  lostPeer_ = true;
}

void Membership::requireMember() const {
  if (!masks()) return;
  const uint32_t evictedBy = std::atomic_ref(call_.state().evictedBy).fetch_add(0);  // as in requireAlive()
  if (evictedBy != 0) faults_.giveUp(FaultKind::kEvicted, static_cast<int>(evictedBy) - 1);
}

void Membership::requireAlive(int peer) {
  // Adding nothing, unlike a load, keeps the reads of the rows before it.
  if (std::atomic_ref(peers_.stateOf(peer).failed).fetch_add(0) == 0) return;
  masks() ? lose(peer) : faults_.giveUp(FaultKind::kAborted, peer);
}

}  // namespace epccl::cpu
