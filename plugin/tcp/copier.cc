// The driver gives small uploads to the compute engine. That is slow, and without MPS it first waits
// milliseconds for the program's kernel to use up its time slice. Three things keep them on a copy engine:
// an address of the source that only the GPU has, the form of a two-dimensional copy, and stores for words.
#include "plugin/tcp/copier.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/log.h"

namespace epccl::plugin::tcp {
namespace {

// From these sizes on, a plain upload takes a copy engine.
constexpr size_t kLargeFromGpuAddress = 2 << 10;
constexpr size_t kLargeFromCpuAddress = 32 << 10;

constexpr size_t kPageBytes = 2 << 20;
constexpr size_t kMostStores = 255;  // That the driver takes at once.

}  // namespace

Copier::Copier(size_t stagingBytes) {
  const ContextScope scope(context_.get());
  check(driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
  try {
    allocateStaging(stagingBytes);
  } catch (...) {
    release();
    throw;
  }
}

Copier::~Copier() { release(); }

void Copier::drain() noexcept {
  const ContextScope scope(context_.get());
  (void)driver().cuStreamSynchronize(stream_);
}

void Copier::release() noexcept {
  const ContextScope scope(context_.get());
  (void)driver().cuStreamSynchronize(stream_);
  (void)driver().cuStreamDestroy(stream_);
  if (!forGpu_ && !staging_.empty()) (void)driver().cuMemFreeHost(staging_.data());
  forCpu_.reset();
  forGpu_.reset();
}

void Copier::allocateStaging(size_t bytes) {
  CUdevice device = 0;
  int node = 0;
  check(driver().cuCtxGetDevice(&device), "find the GPU");
  (void)driver().cuDeviceGetAttribute(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
  const CUmemAllocationProp kind{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(node, 0)}};
  const size_t pages = (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
  CUmemGenericAllocationHandle allocation = 0;
  // A container that may not choose NUMA nodes is refused.
  if (driver().cuMemCreate(&allocation, pages, &kind, 0) != CUDA_SUCCESS) {
    logInfo("the driver maps no host memory, so small copies to the GPU are slower");
    void* pinned = nullptr;
    check(driver().cuMemHostAlloc(&pinned, bytes, 0), "pin host memory");
    staging_ = {static_cast<char*>(pinned), bytes};
    return;
  }
  const std::shared_ptr<void> untilMapped(nullptr, [=](void*) { (void)driver().cuMemRelease(allocation); });
  forGpu_.emplace(allocation, pages, CUmemLocation{CU_MEM_LOCATION_TYPE_DEVICE, device});
  staging_ = {forCpu_.emplace(allocation, pages, kind.location).data(), bytes};
}

CUdeviceptr Copier::onGpu(const char* staged) const {
  return reinterpret_cast<CUdeviceptr>(forGpu_ ? forGpu_->data() + (staged - staging_.data()) : staged);
}

void Copier::addToBatch(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  if (!stores_.empty()) submit();
  targets_.push_back(to);
  sources_.push_back(from);
  sizes_.push_back(bytes);
}

void Copier::download(std::span<char> to, uint64_t from) { addToBatch(onGpu(to.data()), from, to.size()); }

void Copier::upload(uint64_t to, std::span<const char> from) {
  const size_t bytes = from.size();
  if ((bytes == sizeof(uint32_t) || bytes == sizeof(uint64_t)) && to % bytes == 0) {
    uint64_t value = 0;
    std::memcpy(&value, from.data(), bytes);
    return store(to, value, bytes);
  }
  // Two rows must not part a word, which a kernel may be polling.
  if (bytes >= (forGpu_ ? kLargeFromGpuAddress : kLargeFromCpuAddress) || bytes % (2 * sizeof(uint64_t)) != 0)
    return addToBatch(to, onGpu(from.data()), bytes);

  if (!stores_.empty()) submit();
  const CUDA_MEMCPY2D rows{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .srcDevice = onGpu(from.data()),
                           .srcPitch = bytes / 2,
                           .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .dstDevice = to,
                           .dstPitch = bytes / 2,
                           .WidthInBytes = bytes / 2,
                           .Height = 2};
  const ContextScope scope(context_.get());
  isBusy_ = true;
  check(driver().cuMemcpy2DAsync(&rows, stream_), "copy GPU memory");
}

void Copier::store(uint64_t to, uint64_t value, size_t bytes) {
  if (!sizes_.empty() || stores_.size() == kMostStores) submit();
  stores_.push_back({.writeValue = {.operation = bytes == sizeof(uint64_t) ? CU_STREAM_MEM_OP_WRITE_VALUE_64
                                                                           : CU_STREAM_MEM_OP_WRITE_VALUE_32,
                                    .address = to,
                                    .value64 = value}});
}

void Copier::submit() {
  if (sizes_.empty() && stores_.empty()) return;
  const ContextScope scope(context_.get());
  isBusy_ = true;
  CUmemcpyAttributes attributes{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                .flags = CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
  size_t first = 0;
  size_t failed = 0;
  const CUresult result = sizes_.empty()
                              ? driver().cuStreamBatchMemOp(stream_, stores_.size(), stores_.data(), 0)
                              : driver().copyBatch(targets_.data(), sources_.data(), sizes_.data(),
                                                   sizes_.size(), &attributes, &first, 1, &failed, stream_);
  targets_.clear();
  sources_.clear();
  sizes_.clear();
  stores_.clear();
  check(result, "copy GPU memory");
}

void Copier::finish() {
  submit();
  if (!std::exchange(isBusy_, false)) return;
  const ContextScope scope(context_.get());
  check(driver().cuStreamSynchronize(stream_), "copy GPU memory");
}

}  // namespace epccl::plugin::tcp
