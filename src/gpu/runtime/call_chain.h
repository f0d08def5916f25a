// Keeps a communicator's calls in the order issued, whichever streams they are given.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <memory>
#include <mutex>

namespace epccl::gpu {

// Eager calls form one chain, and the calls of each capture another. CUDA forbids a wait from one such chain
// on another, so graph launches are the caller's to order. The GPU's context must be current throughout.
class CallChain {
 public:
  CallChain();

  // Runs `launch`, which puts work on `stream`, behind the call before it.
  template <class Launcher>
  void append(cudaStream_t stream, const Launcher& launch) {
    const std::lock_guard lock(mutex_);
    const Position position = follow(stream);
    launch();
    record(position, stream);
  }

  void awaitEagerCalls();

 private:
  using Id = unsigned long long;  // as CUDA spells it

  struct DestroyEvent {
    void operator()(cudaEvent_t event) const noexcept;
  };
  struct Tail {
    std::unique_ptr<CUevent_st, DestroyEvent> event;
    bool recorded = false;
    Id stream = 0;
    Id capture = 0;
  };
  struct Position {
    Tail* tail;
    Id stream;
  };

  Position follow(cudaStream_t stream);
  Tail& tailOfCapture(Id capture);
  static void record(const Position& position, cudaStream_t stream);

  static constexpr size_t kOpenCaptures = 4;  // whose calls may be issued in turns

  std::mutex mutex_;
  Tail eager_;
  std::array<Tail, kOpenCaptures> captured_;  // most recently used first
};

}  // namespace epccl::gpu
