#include "plugin/tcp/cuda_driver.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/shared_library.h"

#define EPCCL_TEXT(name) #name
#define EPCCL_BIND(name) file->bind(bound.name, EPCCL_TEXT(name));

namespace epccl::plugin::tcp {

const Driver& driver() {
  static const Driver functions = [] {
    std::string why;
    const std::optional<SharedLibrary> file = SharedLibrary::load("libcuda.so.1", &why);
    if (!file) fail(ncclSystemError, "GPU memory was registered, but {}", why);
    Driver bound{};
    EPCCL_DRIVER_FUNCTIONS(EPCCL_BIND)
    file->bind(bound.createContext, "cuCtxCreate_v2");
    file->bind(bound.copyBatch, "cuMemcpyBatchAsync");
    return bound;
  }();
  return functions;
}

void check(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS)
    fail(ncclUnhandledCudaError, "cannot {}: CUDA error {}", what, static_cast<int>(result));
}

ContextScope::ContextScope(CUcontext context)
    : isPushed_(driver().cuCtxPushCurrent(context) == CUDA_SUCCESS) {
  (void)driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

ContextScope::~ContextScope() {
  (void)driver().cuThreadExchangeStreamCaptureMode(&mode_);
  if (isPushed_) (void)driver().cuCtxPopCurrent(nullptr);
}

std::shared_ptr<CUctx_st> ownContext() {
  static std::mutex mutex;
  static std::map<CUdevice, std::weak_ptr<CUctx_st>> contexts;
  CUdevice device = 0;
  check(driver().cuCtxGetDevice(&device), "find the GPU");
  const std::lock_guard lock(mutex);
  if (std::shared_ptr<CUctx_st> shared = contexts[device].lock()) return shared;

  CUcontext created = nullptr;
  check(driver().createContext(&created, CU_CTX_SCHED_SPIN, device), "create a context for copies");
  (void)driver().cuCtxSetLimit(CU_LIMIT_STACK_SIZE, 0);  // Half of its memory, and it runs no kernel.
  (void)driver().cuCtxPopCurrent(nullptr);
  std::shared_ptr<CUctx_st> context(created, driver().cuCtxDestroy);
  contexts[device] = context;
  return context;
}

Mapping::Mapping(CUmemGenericAllocationHandle allocation, size_t bytes, CUmemLocation user) {
  CUdeviceptr address = 0;
  check(driver().cuMemAddressReserve(&address, bytes, 0, 0, 0), "reserve addresses");
  reserved_.reset(reinterpret_cast<char*>(address),
                  [=](char*) { (void)driver().cuMemAddressFree(address, bytes); });
  check(driver().cuMemMap(address, bytes, 0, allocation, 0), "map memory");
  mapped_.reset(reserved_.get(), [=](char*) { (void)driver().cuMemUnmap(address, bytes); });
  const CUmemAccessDesc access{user, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(driver().cuMemSetAccess(address, bytes, &access, 1), "open memory for access");
}

}  // namespace epccl::plugin::tcp
