#include "gpu/runtime/device.h"

#include <sys/mman.h>

#include <cstring>

#include "base/error.h"
#include "gpu/runtime/check.h"
#include "gpu/runtime/driver.h"

namespace epccl::gpu {
namespace {

DeviceTraits inspect(int ordinal, const Context& context) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
  if (properties.major < 8) {
    fail(ncclInvalidUsage,
         "GPU {} ({}) has compute capability {}.{}, but 8.0 or later is needed; EPCCL_DEVICE=host selects "
         "the CPU engine",
         ordinal, properties.name, properties.major, properties.minor);
  }
  const auto require = [&](CUdevice_attribute attribute, const char* feature) {
    int supported = 0;
    check(driver().cuDeviceGetAttribute(&supported, attribute, context.device()), "cuDeviceGetAttribute");
    if (supported == 0) fail(ncclInvalidUsage, "GPU {} ({}) lacks {}", ordinal, properties.name, feature);
  };
  require(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, "virtual memory management");
  require(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, "memory shared by descriptor");
  require(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, "memory pools");

  DeviceTraits traits{.ordinal = ordinal,
                      .sms = properties.multiProcessorCount,
                      .sharedBytes = static_cast<uint32_t>(properties.sharedMemPerBlockOptin),
                      .pciBusId = fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID,
                                              properties.pciBusID, properties.pciDeviceID)};
  std::memcpy(traits.uuid.data(), properties.uuid.bytes, traits.uuid.size());
  return traits;
}

}  // namespace

std::shared_ptr<Device> Device::open(int ordinal, KernelLoader loadKernels) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<Device>> opened;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Device> device = opened[ordinal].lock();
  if (!device) opened[ordinal] = device = std::make_shared<Device>(ordinal, loadKernels);
  return device;
}

Device::Device(int ordinal, KernelLoader loadKernels) : context_(ordinal) {
  const SetupScope scope(context_);
  traits_ = inspect(ordinal, context_);
  loadKernels(traits_);
  try {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    cudaMemPoolProps pool{};
    pool.allocType = cudaMemAllocationTypePinned;
    pool.location.type = cudaMemLocationTypeDevice;
    pool.location.id = ordinal;
    check(cudaMemPoolCreate(&pool_, &pool), "cudaMemPoolCreate");
  } catch (...) {
    close();
    throw;
  }
}

Device::~Device() { close(); }

void Device::close() noexcept {
  const SetupScope scope(context_);
  for (const auto& [bytes, block] : idlePinned_) warnIfFailed(cudaFreeHost(block), "cudaFreeHost");
  for (const auto& [bytes, pages] : idlePages_) {
    warnIfFailed(cudaHostUnregister(pages), "cudaHostUnregister");
    munmap(pages, bytes);
  }
  if (pool_ != nullptr) warnIfFailed(cudaMemPoolDestroy(pool_), "cudaMemPoolDestroy");
  if (stream_ != nullptr) warnIfFailed(cudaStreamDestroy(stream_), "cudaStreamDestroy");
}

void* Device::allocate(size_t bytes) {
  const SetupScope scope(context_);
  void* block = nullptr;
  if (const cudaError_t result = cudaMallocFromPoolAsync(&block, bytes, pool_, stream_)) {
    fail(ncclUnhandledCudaError, "cannot allocate {} bytes on GPU {}: {}", bytes, traits_.ordinal,
         cudaGetErrorString(result));
  }
  check(cudaStreamSynchronize(stream_), "allocating GPU memory");  // now any stream may use it
  return block;
}

void Device::free(void* block) noexcept {
  const SetupScope scope(context_);
  warnIfFailed(cudaFreeAsync(block, stream_), "cudaFreeAsync");
  warnIfFailed(cudaStreamSynchronize(stream_), "freeing GPU memory");  // the pool shrinks at such a wait
}

void* Device::allocatePinned(size_t bytes) {
  {
    const std::lock_guard lock(pinnedMutex_);
    if (auto idle = idlePinned_.extract(bytes)) return idle.mapped();
  }
  const SetupScope scope(context_);
  void* block = nullptr;
  check(cudaHostAlloc(&block, bytes, cudaHostAllocMapped), "allocating pinned host memory");
  return block;
}

void Device::recyclePinned(void* block, size_t bytes) noexcept {
  const std::lock_guard lock(pinnedMutex_);
  idlePinned_.emplace(bytes, block);
}

void* Device::allocatePages(size_t bytes) {
  {
    const std::lock_guard lock(pinnedMutex_);
    if (auto idle = idlePages_.extract(bytes)) return std::memset(idle.mapped(), 0, bytes);
  }
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) failErrno("cannot map {} bytes of host memory", bytes);
  madvise(pages, bytes, MADV_DONTFORK);
  madvise(pages, bytes, MADV_HUGEPAGE);
  try {
    pin(pages, bytes);
  } catch (const Error&) {
    munmap(pages, bytes);
    throw;
  }
  return pages;
}

void Device::pin(void* pages, size_t bytes) {
  if (mprotect(pages, bytes, PROT_READ | PROT_WRITE) != 0)
    failErrno("cannot map {} bytes of host memory", bytes);
  const SetupScope scope(context_);
  check(cudaHostRegister(pages, bytes, cudaHostRegisterMapped), "pinning host memory");
}

void Device::unpin(void* pages, size_t bytes) {
  const SetupScope scope(context_);
  check(cudaHostUnregister(pages), "cudaHostUnregister");
  madvise(pages, bytes, MADV_DONTNEED);
  mprotect(pages, bytes, PROT_NONE);  // as they now are to the GPU
}

void Device::recyclePages(void* pages, size_t bytes) noexcept {
  const std::lock_guard lock(pinnedMutex_);
  idlePages_.emplace(bytes, pages);
}

void Device::copy(void* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const SetupScope scope(context_);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "cudaMemcpyAsync");
  check(cudaStreamSynchronize(stream_), "copying between host and GPU");
}

void Device::clear(void* memory, size_t bytes) {
  if (bytes == 0) return;
  const SetupScope scope(context_);
  check(cudaMemsetAsync(memory, 0, bytes, stream_), "cudaMemsetAsync");
  check(cudaStreamSynchronize(stream_), "clearing GPU memory");
}

}  // namespace epccl::gpu
