// The CUDA driver's functions, bound at run time so that the library loads on a machine without one.
#pragma once

#include <cuda.h>

// Each has had the same signature since CUDA 12.0, the version that is asked for.
#define EPCCL_DRIVER_FUNCTIONS(X)   \
  X(cuGetErrorString)               \
  X(cuDeviceGet)                    \
  X(cuDeviceGetAttribute)           \
  X(cuDevicePrimaryCtxRetain)       \
  X(cuDevicePrimaryCtxRelease)      \
  X(cuCtxGetCurrent)                \
  X(cuCtxSetCurrent)                \
  X(cuPointerGetAttributes)         \
  X(cuMemGetAllocationGranularity)  \
  X(cuMemCreate)                    \
  X(cuMemRelease)                   \
  X(cuMemExportToShareableHandle)   \
  X(cuMemImportFromShareableHandle) \
  X(cuMemGetHandleForAddressRange)  \
  X(cuMemAddressReserve)            \
  X(cuMemAddressFree)               \
  X(cuMemMap)                       \
  X(cuMemUnmap)                     \
  X(cuMemSetAccess)

namespace epccl::gpu {

struct Driver {
#define EPCCL_DECLARE(name) decltype(&::name) name;
  EPCCL_DRIVER_FUNCTIONS(EPCCL_DECLARE)
#undef EPCCL_DECLARE
};

// Throws if there is no driver; once it has returned, it never does.
const Driver& driver();

const char* errorText(CUresult result);

// As those in check.h.
void check(CUresult result, const char* what);
void warnIfFailed(CUresult result, const char* what) noexcept;

}  // namespace epccl::gpu
