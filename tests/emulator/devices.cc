// Small SM90 GPUs, their contexts, and the driver's entry points.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "emulator/machine.h"
#include "gpu/runtime/driver.h"

struct CUctx_st {};

namespace epccl::emulator {
namespace {

CUctx_st contexts[kMaxDevices];
thread_local CUcontext currentContext = nullptr;

int deviceCount() {
  static const auto count = std::clamp<int64_t>(setting("EPCCL_TEST_EMULATED_GPUS", 1), 1, kMaxDevices);
  return static_cast<int>(count);
}

bool exists(int device) { return device >= 0 && device < deviceCount(); }

const char* errorText(int error) {
  thread_local char text[48];
  std::snprintf(text, sizeof text, "error %d of the emulated GPU", error);
  return text;
}

}  // namespace

int64_t setting(const char* name, int64_t fallback) {
  const char* const value = std::getenv(name);
  return value != nullptr && *value != '\0' ? std::atoll(value) : fallback;
}

int currentDevice() { return currentContext == nullptr ? 0 : static_cast<int>(currentContext - contexts); }

}  // namespace epccl::emulator

using namespace epccl::emulator;

// ---- Runtime ----

const char* cudaGetErrorString(cudaError_t error) { return errorText(error); }
cudaError_t cudaGetLastError() { return cudaSuccess; }  // errors are only ever returned

cudaError_t cudaGetDeviceCount(int* count) {
  *count = deviceCount();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = currentDevice();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return cudaErrorInvalidDevice;
  currentContext = &contexts[device];
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (!exists(device)) return cudaErrorInvalidDevice;
  *properties = {};
  std::strcpy(properties->name, "Emulated GPU");
  std::memset(properties->uuid.bytes, device + 1, sizeof properties->uuid.bytes);
  properties->pciDomainID = 0xe000;
  properties->pciBusID = device;
  properties->major = 9;
  properties->multiProcessorCount = kSms;
  properties->sharedMemPerBlockOptin = kMaxSharedBytes;
  properties->totalGlobalMem = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (!exists(device)) return cudaErrorInvalidDevice;
  if (attribute == cudaDevAttrMultiProcessorCount) {
    *value = kSms;
  } else if (attribute == cudaDevAttrGPUDirectRDMAWritesOrdering) {
    *value = cudaGPUDirectRDMAWritesOrderingNone;
  } else {
    return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = nullptr;
#define EPCCL_OFFER(name) \
  if (std::string_view(symbol) == #name) *function = reinterpret_cast<void*>(&name);
  EPCCL_DRIVER_FUNCTIONS(EPCCL_OFFER)
#undef EPCCL_OFFER
  *status = *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// ---- Driver ----

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = errorText(error);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return exists(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

// Asked only whether a feature is supported.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute /*attribute*/, CUdevice /*device*/) {
  *value = 1;
  return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void* /*handle*/, CUdeviceptr /*address*/, size_t /*bytes*/,
                                       CUmemRangeHandleType /*type*/, unsigned long long /*flags*/) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) { return CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = currentContext;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  currentContext = context;
  return CUDA_SUCCESS;
}
