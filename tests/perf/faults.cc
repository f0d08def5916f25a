// Wraps the library's calls, and on the last rank of a CPU run makes the fault that EPCCL_TEST_FAULT names.

#include <epccl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

extern "C" {
decltype(epcclDispatch) __real_epcclDispatch;
decltype(epcclCombine) __real_epcclCombine;
decltype(epcclAllToAllv) __real_epcclAllToAllv;
decltype(epcclBalance) __real_epcclBalance;
decltype(epcclCopyToReplicas) __real_epcclCopyToReplicas;
decltype(epcclAddFromReplicas) __real_epcclAddFromReplicas;
decltype(epcclCommGetStats) __real_epcclCommGetStats;
decltype(epcclCommGetAsyncError) __real_epcclCommGetAsyncError;
}

namespace {

thread_local bool lastRank = false;

bool fault(std::string_view name) {
  const char* wanted = std::getenv("EPCCL_TEST_FAULT");
  return lastRank && wanted != nullptr && name == wanted;
}

template <typename T>
void flipBitIf(std::string_view name, T* memory, int64_t byte = 0) {
  if (fault(name)) static_cast<unsigned char*>(static_cast<void*>(memory))[byte] ^= 1;
}

}  // namespace

extern "C" {

// epccl-perf asks for this after its first, unchecked call, and so before any call that it checks.
ncclResult_t __wrap_epcclCommGetAsyncError(epcclComm_t comm, ncclResult_t* error) {
  epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
  epcclCommGetInfo(comm, &info);
  lastRank = info.rank == info.nranks - 1;
  if (fault("killed")) std::raise(SIGKILL);
  if (fault("aborted")) epcclCommAbort(comm);
  return __real_epcclCommGetAsyncError(comm, error);
}

// One row too many between any two looks.
ncclResult_t __wrap_epcclCommGetStats(epcclComm_t comm, epcclCommStats_t* stats) {
  thread_local uint64_t extraRows = 0;
  const ncclResult_t result = __real_epcclCommGetStats(comm, stats);
  if (fault("net-rows")) stats->netRows += ++extraRows;
  return result;
}

ncclResult_t __wrap_epcclDispatch(epcclPlan_t plan, const epcclDispatchIn_t* in,
                                  const epcclDispatchOut_t* out, cudaStream_t stream) {
  epcclDispatchOut_t changed = *out;
  if (fault("unwritten")) changed.expertCounts = nullptr;
  if (fault("slow")) usleep(50'000);
  if (fault("refused")) changed.capacity = -1;
  const ncclResult_t result = __real_epcclDispatch(plan, in, &changed, stream);
  flipBitIf("first-row", out->rows);
  flipBitIf("last-row", out->rows, out->capacity * in->hidden * 2 - 1);
  flipBitIf("scales", out->scales);
  flipBitIf("ids", out->ids);
  flipBitIf("weights", out->weights);
  flipBitIf("offsets", out->expertOffsets);
  return result;
}

ncclResult_t __wrap_epcclCombine(epcclPlan_t plan, const epcclCombineIn_t* in, const epcclCombineOut_t* out,
                                 cudaStream_t stream) {
  const ncclResult_t result = __real_epcclCombine(plan, in, out, stream);
  flipBitIf("sum", out->rows, out->tokens * in->hidden * 2 - 2);
  return result;
}

ncclResult_t __wrap_epcclAllToAllv(const void* send, int64_t sendCapacity, const int64_t* sendCounts,
                                   void* receive, int64_t capacity, int64_t* counts, ncclDataType_t type,
                                   epcclComm_t comm, cudaStream_t stream) {
  const ncclResult_t result =
      __real_epcclAllToAllv(send, sendCapacity, sendCounts, receive, capacity, counts, type, comm, stream);
  flipBitIf("message", receive, capacity * 2 - 1);
  flipBitIf("counts", counts);
  return result;
}

ncclResult_t __wrap_epcclBalance(const epcclReplicas_t* replicas, const epcclSlots_t* slots, epcclComm_t comm,
                                 cudaStream_t stream) {
  const ncclResult_t result = __real_epcclBalance(replicas, slots, comm, stream);
  thread_local int calls = 0;
  if (++calls > 1) flipBitIf("quotas", replicas->quotas);  // the first plan lays out the buffers
  return result;
}

ncclResult_t __wrap_epcclCopyToReplicas(const epcclReplicas_t* replicas, const int32_t* held,
                                        const epcclExpertTensor_t* tensors, int count, epcclComm_t comm,
                                        cudaStream_t stream) {
  const ncclResult_t result = __real_epcclCopyToReplicas(replicas, held, tensors, count, comm, stream);
  flipBitIf("replica", tensors->spare);
  return result;
}

ncclResult_t __wrap_epcclAddFromReplicas(const epcclReplicas_t* replicas, const epcclExpertTensor_t* tensors,
                                         int count, epcclComm_t comm, cudaStream_t stream) {
  flipBitIf("gradient", tensors->spare, 1);  // of the exponent, which no rounding hides
  return __real_epcclAddFromReplicas(replicas, tensors, count, comm, stream);
}

}  // extern "C"
