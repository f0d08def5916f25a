// Working on one GPU without disturbing the calling thread.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace epccl::gpu {

// A reference to a GPU's primary context: the one that the CUDA runtime uses.
class Context {
 public:
  explicit Context(int ordinal);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  CUdevice device() const { return device_; }
  CUcontext handle() const { return handle_; }

 private:
  CUdevice device_ = 0;
  CUcontext handle_ = nullptr;
};

// Makes a context current for a scope. Restoring with cudaSetDevice instead would create a context on GPU 0
// in every thread that had none. A failure shows in the calls made within the scope.
class ContextScope {
 public:
  explicit ContextScope(const Context& context) noexcept;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

// The same for work that allocates or waits, which CUDA would otherwise refuse during a stream capture in any
// thread, and punish by invalidating that capture.
class SetupScope {
 public:
  explicit SetupScope(const Context& context) noexcept;
  SetupScope(const SetupScope&) = delete;
  SetupScope& operator=(const SetupScope&) = delete;
  ~SetupScope();

 private:
  ContextScope context_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace epccl::gpu
