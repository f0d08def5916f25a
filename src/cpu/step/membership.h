// With masking: which ranks a call goes on without, and whether the others still count this one.
#pragma once

#include <vector>

#include "cpu/step/faults.h"

namespace epccl::cpu {

class Membership {
 public:
  Membership(const RunningCall& call, Faults& faults) : call_(call), peers_(call.peers), faults_(faults) {}

  bool isMasked(int peer) const { return masks() && peers_.maskOf(peer).load() != kMaskClear; }
  bool isEvicted(int peer) const { return masks() && peers_.maskOf(peer).load() == kMaskEvicted; }
  bool isAbsent(int peer) const { return !absent_.empty() && absent_[peer]; }
  bool hasLostPeer() const { return lostPeer_; }  // one that had joined the call

  void evict(int peer) const;
  void leaveOut(int peer);  // of the whole call, which is then complete without it
  // Whether a wait for the peer ends. The call is then incomplete, unless the peer was absent.
  bool givesUpOn(int peer) {
    if (!isEvicted(peer)) return false;
    if (!isAbsent(peer)) lose(peer);
    return true;
  }

  // A rank that has evicted this one no longer keeps its rings still for it. Passing proves that all that was
  // read before is sound.
  void requireMember() const;
  // After reading a peer's rows in place: one that has given up may have reused them meanwhile.
  void requireAlive(int peer);

 private:
  bool masks() const { return peers_.map.masking; }
  void lose(int peer);

  const RunningCall& call_;
  const Peers& peers_;
  Faults& faults_;
  std::vector<bool> absent_;  // empty if none is
  bool lostPeer_ = false;
};

}  // namespace epccl::cpu
