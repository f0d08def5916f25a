// A libcuda.so.1 with what the plugin's TCP side calls. Copies happen only when their stream is waited for,
// and the CPU cannot touch GPU memory.
#include "plugin/fake_cuda.h"

#include <cuda.h>

#include <cstring>
#include <vector>

struct CUstream_st {
  struct Copy {
    CUdeviceptr to;
    CUdeviceptr from;
    size_t bytes;
  };
  std::vector<Copy> copies;
};

namespace {

thread_local int contexts = 0;

void* onHost(CUdeviceptr address) { return reinterpret_cast<void*>(address & ~epccl::kFakeGpuBit); }
CUresult inContext() { return contexts > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

}  // namespace

CUresult cuCtxGetCurrent(CUcontext* /*context*/) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext /*context*/) { return ++contexts, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* /*context*/) { return --contexts, CUDA_SUCCESS; }
CUresult cuMemHostRegister(void* /*memory*/, size_t /*bytes*/, unsigned /*flags*/) { return inContext(); }
CUresult cuMemHostUnregister(void* /*memory*/) { return inContext(); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* /*mode*/) { return CUDA_SUCCESS; }

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned /*flags*/, int /*priority*/) {
  *stream = new CUstream_st;
  return inContext();
}

CUresult cuStreamDestroy(CUstream stream) {
  delete stream;
  return inContext();
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  stream->copies.push_back({to, from, bytes});
  return inContext();
}

CUresult cuStreamSynchronize(CUstream stream) {
  for (const auto& [to, from, bytes] : stream->copies) std::memcpy(onHost(to), onHost(from), bytes);
  stream->copies.clear();
  return inContext();
}
