#include "gpu/runtime/driver.h"

#include "base/error.h"
#include "base/log.h"
#include "gpu/runtime/check.h"

namespace epccl::gpu {
namespace {

constexpr unsigned kDriverVersion = 12000;

template <class Function>
void bind(Function& function, const char* name) {
  void* address = nullptr;
  cudaDriverEntryPointQueryResult found{};
  check(cudaGetDriverEntryPointByVersion(name, &address, kDriverVersion, cudaEnableDefault, &found),
        "loading the CUDA driver");
  if (found != cudaDriverEntryPointSuccess || address == nullptr) {
    fail(ncclUnhandledCudaError, "the CUDA driver has no {}; install a driver for CUDA 12 or later", name);
  }
  function = reinterpret_cast<Function>(address);
}

Driver bindAll() {
  Driver bound{};
#define EPCCL_BIND(name) bind(bound.name, #name);
  EPCCL_DRIVER_FUNCTIONS(EPCCL_BIND)
#undef EPCCL_BIND
  return bound;
}

}  // namespace

const Driver& driver() {
  static const Driver bound = bindAll();
  return bound;
}

const char* errorText(CUresult result) {
  const char* text = nullptr;
  return driver().cuGetErrorString(result, &text) == CUDA_SUCCESS ? text : "unknown error";
}

void check(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS) fail(ncclUnhandledCudaError, "{} failed: {}", what, errorText(result));
}

void warnIfFailed(CUresult result, const char* what) noexcept {
  if (result == CUDA_SUCCESS || result == CUDA_ERROR_DEINITIALIZED) return;
  logWarn("{} failed: {}", what, errorText(result));
}

}  // namespace epccl::gpu
