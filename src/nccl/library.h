#pragma once

#include <nccl.h>

#include <functional>
#include <optional>

#include "base/deadline.h"
#include "base/shared_library.h"

namespace epccl::nccl {

// NCCL, bound at run time. Two copies in a process would not know each other's communicators or groups.
class NcclLibrary {
 public:
  static std::optional<NcclLibrary> alreadyLoaded();
  static NcclLibrary load();  // the same copy if there is one; throws if NCCL is not installed

  // Sees a call on a non-blocking communicator through; gives ncclInProgress if the deadline comes first.
  [[nodiscard]] ncclResult_t settle(ncclResult_t result, ncclComm_t comm, const Deadline& deadline) const;
  void check(ncclResult_t result, const char* call) const;

  decltype(ncclGetUniqueId)* getUniqueId = nullptr;
  decltype(ncclGetErrorString)* getErrorString = nullptr;
  decltype(ncclCommInitRank)* commInitRank = nullptr;
  decltype(ncclCommDestroy)* commDestroy = nullptr;
  decltype(ncclCommAbort)* commAbort = nullptr;
  decltype(ncclCommGetAsyncError)* commGetAsyncError = nullptr;
  decltype(ncclCommCount)* commCount = nullptr;
  decltype(ncclCommUserRank)* commUserRank = nullptr;
  decltype(ncclCommCuDevice)* commCuDevice = nullptr;
  decltype(ncclAllGather)* allGather = nullptr;

 private:
  explicit NcclLibrary(const SharedLibrary& library);
};

// NCCL's calls have no time-out and are deferred by the calling thread's group, so `work` runs on a thread of
// its own, on `cudaDevice` unless that is -1. If `check` throws first, the thread is left behind: `work` must
// own all that it uses.
void runAside(int cudaDevice, std::function<void()> work, const std::function<void()>& check);

}  // namespace epccl::nccl
