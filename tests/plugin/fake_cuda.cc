// A libcuda.so.1 with what the plugin's TCP side calls. Copies happen only when their stream is waited for,
// and the CPU cannot touch GPU memory. The program's context is always held up by a kernel.
#include "plugin/fake_cuda.h"

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

struct CUctx_st {};
struct CUstream_st {
  std::vector<std::function<void()>> work;
};

namespace {

thread_local std::vector<CUcontext> contexts;  // Above the program's.

char* onHost(CUdeviceptr address) { return reinterpret_cast<char*>(address & ~epccl::kFakeGpuBit); }
CUresult inOwnContext() {
  return !contexts.empty() && contexts.back() != nullptr ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_TIMEOUT;
}
CUresult resultOf(bool succeeded) { return succeeded ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

void queueCopy(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  stream->work.emplace_back([=] { std::memcpy(onHost(to), onHost(from), bytes); });
}

}  // namespace

std::function<void()>& epccl::fakeKernel() {
  thread_local std::function<void()> kernel;
  return kernel;
}

// ---- Contexts

extern "C" CUresult cuCtxCreate_v2(CUcontext* context, unsigned /*flags*/, CUdevice /*device*/) {
  return cuCtxPushCurrent(*context = new CUctx_st);
}
CUresult cuCtxDestroy(CUcontext context) { return delete context, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* /*context*/) { return contexts.pop_back(), CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }
CUresult cuCtxSetLimit(CUlimit /*limit*/, size_t /*value*/) { return inOwnContext(); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute /*attribute*/, CUdevice /*device*/) {
  return *value = -1, CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* /*mode*/) { return CUDA_SUCCESS; }

// ---- Memory

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return *memory = new char[bytes], inOwnContext();
}
CUresult cuMemFreeHost(void* memory) { return delete[] static_cast<char*>(memory), inOwnContext(); }

CUresult cuMemCreate(CUmemGenericAllocationHandle* allocation, size_t bytes, const CUmemAllocationProp* kind,
                     unsigned long long /*flags*/) {
  if (std::getenv(epccl::kFakeRefusesHostMappings) != nullptr || kind->location.id != 0)
    return CUDA_ERROR_NOT_SUPPORTED;
  const int file = memfd_create("fake-cuda", MFD_CLOEXEC);
  *allocation = file;
  return resultOf(ftruncate(file, static_cast<off_t>(bytes)) == 0);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle allocation) {
  return resultOf(close(static_cast<int>(allocation)) == 0);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/, CUdeviceptr /*wanted*/,
                             unsigned long long /*flags*/) {
  void* reserved = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *address = reinterpret_cast<CUdeviceptr>(reserved);
  return resultOf(reserved != MAP_FAILED);
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  return resultOf(munmap(onHost(address), bytes) == 0);
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t /*offset*/,
                  CUmemGenericAllocationHandle allocation, unsigned long long /*flags*/) {
  return resultOf(mmap(onHost(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED,
                       static_cast<int>(allocation), 0) != MAP_FAILED);
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* /*users*/,
                        size_t /*count*/) {
  return resultOf(mprotect(onHost(address), bytes, PROT_READ | PROT_WRITE) == 0);
}
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return resultOf(mprotect(onHost(address), bytes, PROT_NONE) == 0);
}

// ---- Streams

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return *stream = new CUstream_st, inOwnContext();
}
CUresult cuStreamDestroy(CUstream stream) { return delete stream, inOwnContext(); }

// The last copy of a batch happens first.
#undef cuMemcpyBatchAsync
extern "C" CUresult cuMemcpyBatchAsync(const CUdeviceptr* to, const CUdeviceptr* from, const size_t* bytes,
                                       size_t count, CUmemcpyAttributes* /*attributes*/, size_t* /*first*/,
                                       size_t /*attributeCount*/, size_t* /*failed*/, CUstream stream) {
  while (count-- != 0) queueCopy(stream, to[count], from[count], bytes[count]);
  return inOwnContext();
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  for (size_t row = 0; row < copy->Height; ++row) {
    queueCopy(stream, copy->dstDevice + row * copy->dstPitch, copy->srcDevice + row * copy->srcPitch,
              copy->WidthInBytes);
  }
  return inOwnContext();
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations,
                            unsigned /*flags*/) {
  for (const auto& operation : std::span(operations, count)) {
    const auto& store = operation.writeValue;
    const size_t bytes = store.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64 ? 8 : 4;
    if (count >= 256 || store.address % bytes != 0) return CUDA_ERROR_INVALID_VALUE;
    stream->work.emplace_back([=] { std::memcpy(onHost(store.address), &store.value64, bytes); });
  }
  return inOwnContext();
}

CUresult cuStreamSynchronize(CUstream stream) {
  for (const auto& step : std::exchange(stream->work, {})) {
    step();
    if (epccl::fakeKernel()) epccl::fakeKernel()();
  }
  return inOwnContext();
}
