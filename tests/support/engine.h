// One rank's memory and streams on the engine under test.
//
// Ranks that are threads share a CUDA context. There, whatever waits for the whole device deadlocks with a
// kernel that waits for a rank that has yet to launch. Members marked "quiet" may do so, and belong in
// Rank::quietly(); the others are safe at any time.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "epccl.h"

namespace epccl::test {

// Engine memory with two host mirrors that copy() accepts.
struct Mirrored {
  std::byte* memory = nullptr;
  std::byte* image = nullptr;
  std::byte* found = nullptr;
};

class Engine {
 public:
  virtual ~Engine() = default;

  virtual void select() = 0;  // makes its GPU the calling thread's

  virtual Mirrored acquire(size_t bytes) = 0;
  virtual void release(const Mirrored& mirrored) = 0;
  virtual std::shared_ptr<std::byte> allocate(size_t bytes) = 0;  // quiet, and so is its release

  // Waits for the copy, and not for the streams.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  virtual cudaStream_t stream(int index) = 0;  // the first use of an index above 0 is quiet
  virtual void synchronize() = 0;              // waits for all of those streams
};

std::unique_ptr<Engine> makeCpuEngine();

// ---- The GPU. ----

bool hasGpu();
int gpusInUse();
int gpuOf(int rank);
int multiprocessors();
size_t freeGpuBytes();

// Quiet. Pinning memory is slow, so each rank's engine is kept for the next test.
Engine& cudaEngine(int rank, size_t arenaBytes);

bool isIdle(cudaStream_t stream);
void holdUp(cudaStream_t stream, int milliseconds);
void copyInOrder(void* to, const void* from, size_t bytes, cudaStream_t stream);

class Graph {
 public:
  Graph(cudaStream_t stream, const std::function<void()>& calls);  // quiet
  void launch(cudaStream_t stream) const;

 private:
  std::shared_ptr<CUgraphExec_st> executable_;
};

}  // namespace epccl::test
