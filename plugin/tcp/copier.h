#pragma once

#include <cuda.h>

#include <span>

namespace epccl::plugin::tcp {

// Copies between a GPU and pinned memory while kernels wait for the result: on a stream of its own, and
// without allocating or loading anything once it is made. It binds the CUDA driver at run time.
class Copier {
 public:
  // For the calling thread's CUDA context. It pins `staging` for as long as it lives.
  explicit Copier(std::span<char> staging);
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  // On any thread. Copies happen in order, by the time that finish() returns.
  void start(void* to, const void* from, size_t bytes);
  void finish();

 private:
  class Scope;

  char* staging_;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  bool isBusy_ = false;
};

}  // namespace epccl::plugin::tcp
