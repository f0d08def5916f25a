#pragma once

#include <cstdint>
#include <vector>

namespace epccl::net {

// The puts that have arrived in GPU memory, until a flush has made them safe to read there. One flush covers
// all that came before it began.
class HeldPuts {
 public:
  struct Arrival {
    int peer;
    uint32_t tag;
  };

  void hold(Arrival arrival) { waiting_.push_back(arrival); }

  [[nodiscard]] bool isFlushing() const { return !covered_.empty(); }
  [[nodiscard]] bool wantsFlush() const { return !isFlushing() && !waiting_.empty(); }
  void beginFlush() { covered_.swap(waiting_); }
  template <class Release>
  void endFlush(Release release) {
    for (const Arrival& arrival : covered_) release(arrival);
    covered_.clear();
  }

 private:
  std::vector<Arrival> waiting_;
  std::vector<Arrival> covered_;
};

}  // namespace epccl::net
