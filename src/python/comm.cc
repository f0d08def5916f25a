#include "python/comm.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

namespace epccl::python {
namespace {

// Enough for two overlapped batches of a few shapes. A call that needs a larger plan outlasts its allocation.
constexpr size_t kMostSparePlans = 8;
constexpr size_t kMostSparePlanBytes = 1 << 20;

void destroyWithoutGil(epcclComm_t comm) {
  const nb::gil_scoped_release unlocked;
  epcclCommDestroy(comm);  // which logs a failure
}

auto fieldsOf(const epcclShape_t& shape) {
  return std::tie(shape.experts, shape.topk, shape.layout, shape.localExperts, shape.alignment,
                  shape.maxTokens, shape.maxRecvTokens, shape.direct);
}

}  // namespace

Comm::Comm(int ranks, const nb::bytes& uniqueId, int rank, uintptr_t ncclComm, const epcclConfig_t& config,
           nb::object device)
    : device_(std::move(device)) {
  epcclUniqueId id;
  if (uniqueId.size() != sizeof id)
    throw ArgumentError(ranks == kJoins ? "token did not come from Communicator.token()"
                                        : "the ranks did not share an epccl unique id");
  std::memcpy(&id, uniqueId.c_str(), sizeof id);
  epcclComm_t made = nullptr;
  {
    const nb::gil_scoped_release unlocked;
    check(ranks == kJoins
              ? epcclCommJoin(&made, id, rank, &config)
              : epcclCommInitRank(&made, ranks, id, rank, reinterpret_cast<ncclComm_t>(ncclComm), &config));
  }
  handle_.reset(made, destroyWithoutGil);
  check(epcclCommGetInfo(made, &info_));
}

epcclComm_t Comm::get() const {
  if (!handle_) throw Error("the communicator has been destroyed");
  return handle_.get();
}

void Comm::destroy() {
  handle_.reset();
  std::exchange(pool_, {});
  std::exchange(sparePlans_, {});
}

void Comm::raise(epcclComm_t comm, ncclResult_t result) const {
  if (result == ncclInvalidArgument && info_.device == epcclDeviceHost) {
    const std::string message = epcclGetLastError(nullptr);
    ncclResult_t found = ncclSuccess;  // what the CPU engine finds as it runs, it also keeps
    epcclCommGetAsyncError(comm, &found);
    if (found == ncclInvalidArgument) throw DataError(message);
    throw ArgumentError(message);
  }
  if (result == ncclRemoteError && info_.device == epcclDeviceHost) {
    const std::string message = epcclGetLastError(nullptr);
    ncclResult_t found = ncclSuccess;  // likewise, where an all-to-all has lost a rank
    epcclCommGetAsyncError(comm, &found);
    throw RemoteError(message);
  }
  check(result);
  throw Error("a call failed without an error");
}

nb::object Comm::pool() {
  if (!pool_ || !handle_) return nb::none();
  try {
    checkAsync();
  } catch (const DataError&) {
    foundByPool_ = std::current_exception();
  } catch (const std::runtime_error&) {
    ncclResult_t again = ncclSuccess;
    check(epcclCommGetAsyncError(get(), &again));
    if (again != ncclSuccess) return nb::none();
    foundByPool_ = std::current_exception();
  }
  return pool_;
}

void Comm::checkAsync() {
  ncclResult_t found = ncclSuccess;
  check(epcclCommGetAsyncError(get(), &found));
  if (found == ncclInvalidArgument) throw DataError(epcclGetLastError(nullptr));
  check(found);
  if (foundByPool_) std::rethrow_exception(std::exchange(foundByPool_, nullptr));
}

std::optional<PlanInTensor> Comm::takeSparePlan(const epcclShape_t& shape, cudaStream_t home) {
  const auto found = std::find_if(sparePlans_.rbegin(), sparePlans_.rend(), [&](const PlanInTensor& plan) {
    return plan.home == home && fieldsOf(plan.shape) == fieldsOf(shape);
  });
  if (found == sparePlans_.rend()) return std::nullopt;
  PlanInTensor plan = std::move(*found);
  sparePlans_.erase(std::next(found).base());
  return plan;
}

// Its calls may not have run yet, but the library orders the next behind them on any stream.
void Comm::keepSparePlan(PlanInTensor plan) {
  if (!handle_ || plan.bytes > kMostSparePlanBytes || splitTensors_.contains(plan.handle.get())) return;
  std::optional<PlanInTensor> oldest;  // freed last, since freeing a tensor lets other threads run
  if (sparePlans_.size() == kMostSparePlans) {
    oldest = std::move(sparePlans_.front());
    sparePlans_.erase(sparePlans_.begin());
  }
  sparePlans_.push_back(std::move(plan));
}

nb::object Comm::releaseTensors(epcclPlan_t plan) {
  auto node = splitTensors_.extract(plan);
  return node ? std::move(node.mapped()) : nb::none();
}

}  // namespace epccl::python
