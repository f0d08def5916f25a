#include "health/liveness.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstring>

#include "base/error.h"

namespace epccl::health {

struct LivenessTable::Entry {
  pthread_mutex_t life;
  std::atomic<PeerState> state;
  std::array<char, 400> reason;
};

size_t LivenessTable::bytesFor(int ranks) { return ranks * sizeof(Entry); }

LivenessTable::Entry& LivenessTable::entry(int rank) const {
  return reinterpret_cast<Entry*>(memory_->data())[rank];
}

void LivenessTable::enter() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  int error = pthread_mutex_init(&entry(rank_).life, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (error == 0) error = pthread_mutex_lock(&entry(rank_).life);
  if (error != 0) fail(ncclSystemError, "cannot take a robust mutex: {}", errnoText(error));
}

void LivenessTable::leave() { pthread_mutex_unlock(&entry(rank_).life); }

void LivenessTable::announce(PeerState state, std::string_view reason) {
  Entry& own = entry(rank_);
  if (own.state == PeerState::kPresent) reason.copy(own.reason.data(), own.reason.size());
  own.state = state;
}

PeerState LivenessTable::stateOf(int peer) {
  Entry& theirs = entry(peer);
  if (PeerState seen = theirs.state; seen == PeerState::kPresent || seen == PeerState::kFailed) {
    const int result = pthread_mutex_trylock(&theirs.life);
    if (result == EOWNERDEAD) theirs.state.compare_exchange_strong(seen, PeerState::kDied);
    if (result == 0 || result == EOWNERDEAD) pthread_mutex_unlock(&theirs.life);
  }
  return theirs.state;
}

std::string LivenessTable::reasonOf(int peer) const {
  const auto& reason = entry(peer).reason;
  return {reason.data(), strnlen(reason.data(), reason.size())};
}

}  // namespace epccl::health
