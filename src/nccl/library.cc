#include "nccl/library.h"

#include <cuda_runtime_api.h>

#include <future>
#include <thread>

#include "base/error.h"
#include "gpu/runtime/check.h"

namespace epccl::nccl {
namespace {

using namespace std::chrono_literals;

constexpr const char* kLibraryName = "libnccl.so.2";

}  // namespace

NcclLibrary::NcclLibrary(const SharedLibrary& library) {
  library.bind(getUniqueId, "ncclGetUniqueId");
  library.bind(getErrorString, "ncclGetErrorString");
  library.bind(commInitRank, "ncclCommInitRank");
  library.bind(commDestroy, "ncclCommDestroy");
  library.bind(commAbort, "ncclCommAbort");
  library.bind(commGetAsyncError, "ncclCommGetAsyncError");
  library.bind(commCount, "ncclCommCount");
  library.bind(commUserRank, "ncclCommUserRank");
  library.bind(commCuDevice, "ncclCommCuDevice");
  library.bind(allGather, "ncclAllGather");
}

std::optional<NcclLibrary> NcclLibrary::alreadyLoaded() {
  const std::optional<SharedLibrary> library = SharedLibrary::alreadyLoaded(kLibraryName);
  return library ? std::optional(NcclLibrary(*library)) : std::nullopt;
}

NcclLibrary NcclLibrary::load() {
  if (std::optional<NcclLibrary> loaded = alreadyLoaded()) return *loaded;
  std::string why;
  const std::optional<SharedLibrary> library = SharedLibrary::load(kLibraryName, &why);
  if (!library) fail(ncclSystemError, "cannot load NCCL: {}; install it, or set LD_LIBRARY_PATH", why);
  return NcclLibrary(*library);
}

ncclResult_t NcclLibrary::settle(ncclResult_t result, ncclComm_t comm, const Deadline& deadline) const {
  while (result == ncclInProgress) {
    if (const ncclResult_t asked = commGetAsyncError(comm, &result); asked != ncclSuccess) return asked;
    if (result != ncclInProgress || deadline.expired()) break;
    std::this_thread::sleep_for(1ms);
  }
  // Older NCCL keeps the job in the issuing thread's storage until a further call has collected it.
  int ranks = 0;
  return result == ncclSuccess ? commCount(comm, &ranks) : result;
}

void NcclLibrary::check(ncclResult_t result, const char* call) const {
  if (result == ncclInProgress) fail(ncclRemoteError, "timed out in {}", call);
  if (result != ncclSuccess) fail(result, "{} failed: {}", call, getErrorString(result));
}

void runAside(int cudaDevice, std::function<void()> work, const std::function<void()>& check) {
  std::packaged_task<void()> task([cudaDevice, work = std::move(work)] {
    if (cudaDevice >= 0) gpu::check(cudaSetDevice(cudaDevice), "cudaSetDevice");
    work();
  });
  std::future<void> done = task.get_future();
  std::thread thread(std::move(task));
  try {
    while (done.wait_for(20ms) != std::future_status::ready) check();
  } catch (...) {
    thread.detach();
    throw;
  }
  thread.join();
  done.get();
}

}  // namespace epccl::nccl
