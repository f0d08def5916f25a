#pragma once

#include <cuda.h>

#include <memory>

// The header's macros turn each name into that of its current version.
#define EPCCL_DRIVER_FUNCTIONS(each)                                                                       \
  each(cuCtxDestroy) each(cuCtxGetDevice) each(cuCtxPopCurrent) each(cuCtxPushCurrent) each(cuCtxSetLimit) \
      each(cuDeviceGetAttribute) each(cuMemAddressFree) each(cuMemAddressReserve) each(cuMemCreate)        \
          each(cuMemFreeHost) each(cuMemHostAlloc) each(cuMemMap) each(cuMemRelease) each(cuMemSetAccess)  \
              each(cuMemUnmap) each(cuMemcpy2DAsync) each(cuStreamBatchMemOp) each(cuStreamCreate)         \
                  each(cuStreamDestroy) each(cuStreamSynchronize) each(cuThreadExchangeStreamCaptureMode)

// What the TCP carrier needs of the CUDA driver, which it binds at run time.
namespace epccl::plugin::tcp {

struct Driver {
#define EPCCL_MEMBER(name) decltype(&::name) name;
  EPCCL_DRIVER_FUNCTIONS(EPCCL_MEMBER)
#undef EPCCL_MEMBER
  // These two as CUDA 12.8 has them, whichever the header. Later drivers keep both.
  CUresult (*createContext)(CUcontext* context, unsigned flags, CUdevice device);
  CUresult (*copyBatch)(CUdeviceptr* targets, CUdeviceptr* sources, size_t* sizes, size_t count,
                        CUmemcpyAttributes* attributes, size_t* firstOfAttributes, size_t attributeCount,
                        size_t* failed, CUstream stream);
};

const Driver& driver();
void check(CUresult result, const char* what);

// Makes a context current. NCCL's threads have none, and another thread may be capturing a graph. A failure
// shows in the calls within.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool isPushed_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// The plugin's own context on the calling thread's GPU. In the program's context, copies would wait for the
// very kernel that waits for them whenever the program loads a kernel, frees memory or uses many streams.
std::shared_ptr<CUctx_st> ownContext();

// One mapping of an allocation of the driver's.
class Mapping {
 public:
  Mapping(CUmemGenericAllocationHandle allocation, size_t bytes, CUmemLocation user);

  [[nodiscard]] char* data() const { return mapped_.get(); }

 private:
  std::shared_ptr<char> reserved_;
  std::shared_ptr<char> mapped_;
};

}  // namespace epccl::plugin::tcp
