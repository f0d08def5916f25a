// A communicator, with the plans that it keeps for reuse and the tensors of its open split calls.
#pragma once

#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "python/arguments.h"
#include "python/errors.h"
#include "python/interrupt.h"

namespace epccl::python {

// One of the library's plans, in a tensor.
struct PlanInTensor {
  struct Destroy {
    void operator()(epcclPlan_t plan) const { epcclPlanDestroy(plan); }
  };

  epcclShape_t shape;
  cudaStream_t home;
  nb::object memory;
  size_t bytes;
  std::unique_ptr<epcclPlan, Destroy> handle;
};

// Everything here needs the GIL.
class Comm {
 public:
  static constexpr int kJoins = 0;  // for `ranks`, with a token for `uniqueId`

  Comm(int ranks, const nb::bytes& uniqueId, int rank, uintptr_t ncclComm, const epcclConfig_t& config,
       nb::object device);

  [[nodiscard]] const epcclCommInfo_t& info() const { return info_; }
  [[nodiscard]] nb::handle device() const { return device_; }
  [[nodiscard]] bool destroyed() const { return !handle_; }
  [[nodiscard]] epcclComm_t get() const;
  void destroy();
  // Whoever holds this puts off the destruction.
  [[nodiscard]] std::shared_ptr<epcclComm> share() const { return handle_; }

  // What allocates rows in registered memory, or None. After a failure a late peer may still write there.
  nb::object pool();
  void setPool(nb::object pool) { pool_ = std::move(pool); }

  // Runs a call that may wait. Other threads go on meanwhile, so they take turns here, and one that destroys
  // the communicator leaves the work to whoever uses it last.
  template <class Call>
  void run(const Call& call, bool waitsForGpu = false) {
    epcclComm_t comm = get();
    const std::shared_ptr<epcclComm> inUse = handle_;
    std::optional<Interruptible> interruptible;
    if (waitsForGpu || info_.device == epcclDeviceHost) interruptible.emplace(comm);
    const nb::gil_scoped_release unlocked;
    const std::lock_guard turn(calls_);
    if (const ncclResult_t result = call(); result != ncclSuccess) raise(comm, result);
  }
  // Throws what calls that have run so far have found.
  void checkAsync();
  void refuse(const char* reason) const {
    if (handle_) check(epcclCommRefuse(handle_.get(), reason));
  }

  std::optional<PlanInTensor> takeSparePlan(const epcclShape_t& shape, cudaStream_t home);
  void keepSparePlan(PlanInTensor plan);

  // A later call may finish a split call, even if its caller has dropped it.
  void holdTensors(epcclPlan_t plan, nb::object tensors) { splitTensors_[plan] = std::move(tensors); }
  nb::object releaseTensors(epcclPlan_t plan);

 private:
  [[noreturn]] void raise(epcclComm_t comm, ncclResult_t result) const;

  nb::object device_;
  std::map<epcclPlan_t, nb::object> splitTensors_;
  std::vector<PlanInTensor> sparePlans_;  // the latest last
  std::shared_ptr<epcclComm> handle_;  // destroyed first, since that waits for the calls that use the above
  nb::object pool_;
  std::exception_ptr foundByPool_;  // an error that the library gives only once
  epcclCommInfo_t info_ = EPCCL_COMM_INFO_INITIALIZER;
  std::mutex calls_;
};

}  // namespace epccl::python
