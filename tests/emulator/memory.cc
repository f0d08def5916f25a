// GPU memory: poisoned, with a page that faults behind each allocation and a check of the gap before it.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>

#include "emulator/kernel.h"
#include "emulator/machine.h"
#include "protocol/portable.h"

namespace epccl::emulator {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kGranularity = 2 << 20;
constexpr size_t kMostPoisonedBytes = 64 << 20;  // the rest of a huge allocation may never be touched

struct Registry {
  std::mutex mutex;
  std::map<uintptr_t, Allocation, std::greater<>> allocations;
};
Registry& registry = *new Registry;  // never destroyed, since streams may outlive main()

void remember(void* start, size_t bytes, MemoryKind kind, int device) {
  const auto address = reinterpret_cast<uintptr_t>(start);
  const std::lock_guard lock(registry.mutex);
  registry.allocations[address] = {address, bytes, kind, device};
}

std::optional<Allocation> forget(void* start) {
  const std::lock_guard lock(registry.mutex);
  const auto node = registry.allocations.extract(reinterpret_cast<uintptr_t>(start));
  return node ? std::optional(node.mapped()) : std::nullopt;
}

cudaError_t allocate(void** pointer, size_t bytes, MemoryKind kind) {
  *pointer = nullptr;
  if (const cudaError_t error = checkNoCapture(); error != cudaSuccess || bytes == 0) return error;
  if (bytes > kMemoryBytes) return cudaErrorMemoryAllocation;
  const size_t mapped = roundUp(bytes, kPageBytes);
  std::byte* const pages = mapGuarded(mapped, PROT_READ | PROT_WRITE);
  if (pages == nullptr) return cudaErrorMemoryAllocation;
  std::memset(pages, kPoison, std::min(mapped, kMostPoisonedBytes));
  std::memset(pages + mapped - kPageBytes, kPoison, kPageBytes);
  *pointer = pages + mapped - roundUp(bytes, kAlignment);
  remember(*pointer, bytes, kind, currentDevice());
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  if (pointer == nullptr) return cudaSuccess;
  const std::optional<Allocation> allocation = forget(pointer);
  if (!allocation) return cudaErrorInvalidValue;
  auto* const start = static_cast<std::byte*>(pointer);
  std::byte* const end = start + roundUp(allocation->bytes, kAlignment);
  std::byte* const pages = end - roundUp(allocation->bytes, kPageBytes);
  const auto isPoison = [](std::byte each) { return each == std::byte{kPoison}; };
  if (!std::all_of(pages, start, isPoison) || !std::all_of(start + allocation->bytes, end, isPoison)) {
    misuse("something wrote just outside the allocation of %zu bytes at %p", allocation->bytes, pointer);
  }
  unmapGuarded(pages, end - pages);
  return cudaSuccess;
}

CUresult resultOf(bool succeeded) { return succeeded ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
void* pointerTo(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

constexpr int kHost = -1;
enum PeerAccess { kRefused, kWorks, kLosesWrites };

std::string pathOf(int process, int file) {
  return "/proc/" + std::to_string(process) + "/fd/" + std::to_string(file);
}

// A memfd's name says where the memory lies, and whether it is shared over a fabric.
struct Origin {
  int device = kHost;
  int onFabric = 0;

  static Origin of(int file) {
    Origin origin;
    const std::string name = std::filesystem::read_symlink(pathOf(getpid(), file));
    if (std::sscanf(name.c_str(), "/memfd:gpu-memory %d %d", &origin.device, &origin.onFabric) != 2)
      misuse("%s is no handle", name.c_str());
    return origin;
  }
  std::string name() const { return "gpu-memory " + std::to_string(device) + " " + std::to_string(onFabric); }
};

struct FabricHandle {
  int process;
  int file;
};

}  // namespace

std::optional<Allocation> findAllocation(const void* address) {
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.allocations.lower_bound(reinterpret_cast<uintptr_t>(address));
  if (found == registry.allocations.end() || !found->second.holds(address, 1)) return std::nullopt;
  return found->second;
}

std::byte* mapGuarded(size_t bytes, int protection) {
  void* const all =
      mmap(nullptr, bytes + 2 * kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (all == MAP_FAILED) return nullptr;
  std::byte* const pages = static_cast<std::byte*>(all) + kPageBytes;
  madvise(pages, bytes, MADV_NOHUGEPAGE);  // a fiber touches little of its stack
  return mprotect(pages, bytes, protection) == 0 ? pages : nullptr;
}

void unmapGuarded(void* pages, size_t bytes) {
  munmap(static_cast<std::byte*>(pages) - kPageBytes, bytes + 2 * kPageBytes);
}

}  // namespace epccl::emulator

using namespace epccl::emulator;

// ---- The runtime's allocators ----

cudaError_t cudaMalloc(void** pointer, size_t bytes) { return allocate(pointer, bytes, MemoryKind::kDevice); }
cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, MemoryKind::kPinned);
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return cudaMallocHost(pointer, bytes);
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned /*flags*/) {
  remember(pointer, bytes, MemoryKind::kPinned, currentDevice());
  return checkNoCapture();
}

cudaError_t cudaMallocManaged(void** pointer, size_t bytes, unsigned /*flags*/) {
  return cudaMalloc(pointer, bytes);
}

// As on a GPU, these wait for everything that runs.
cudaError_t cudaFree(void* pointer) {
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  return release(pointer);
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaHostUnregister(void* pointer) {
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  return forget(pointer) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* /*properties*/) {
  *pool = reinterpret_cast<cudaMemPool_t>(&registry);
  return checkNoCapture();
}
cudaError_t cudaMemPoolDestroy(cudaMemPool_t /*pool*/) { return checkNoCapture(); }

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t bytes, cudaMemPool_t /*pool*/,
                                    cudaStream_t /*stream*/) {
  return cudaMalloc(pointer, bytes);
}
// As in a graph, the address is only reserved until the stream gets there. Such a graph runs once at most.
cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t stream) {
  const size_t mapped = epccl::roundUp(bytes, kPageBytes);
  void* const pages = *pointer = mapGuarded(mapped, PROT_NONE);
  if (pages == nullptr) return cudaErrorMemoryAllocation;
  return enqueue(stream, [=, device = currentDevice()] {
    mprotect(pages, mapped, PROT_READ | PROT_WRITE);
    remember(std::memset(pages, kPoison, mapped), mapped, MemoryKind::kDevice, device);
  });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return enqueue(stream, [=] {
    if (release(pointer) != cudaSuccess) misuse("cudaFreeAsync of %p, which is no allocation", pointer);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const std::optional<Allocation> found = findAllocation(pointer)) {
    attributes->type = found->kind == MemoryKind::kDevice ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = found->device;
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const std::lock_guard lock(registry.mutex);
  *free = *total = kMemoryBytes;
  for (const auto& [start, allocation] : registry.allocations) {
    if (allocation.kind == MemoryKind::kDevice) *free -= std::min(*free, allocation.bytes);
  }
  return cudaSuccess;
}

// ---- The driver's virtual memory. A handle is a memfd. ----

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  const Origin origin{
      properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? properties->location.id : kHost,
      properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_FABRIC};
  if ((origin.onFabric != 0 || origin.device == kHost) && setting("EPCCL_TEST_EMULATED_REFUSALS", 0) != 0)
    return CUDA_ERROR_NOT_PERMITTED;
  if (bytes == 0 || bytes % kGranularity != 0) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > kMemoryBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  const int file = memfd_create(origin.name().c_str(), MFD_CLOEXEC);
  if (file < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  *handle = file;
  // Only the start, where a workspace has its control words: poisoning its rings would slow every test.
  const std::vector<char> poison(kGranularity, static_cast<char>(kPoison));
  return resultOf(write(file, poison.data(), poison.size()) == std::ssize(poison) &&
                  ftruncate(file, static_cast<off_t>(bytes)) == 0);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return resultOf(close(static_cast<int>(handle)) == 0);
}

CUresult cuMemExportToShareableHandle(void* key, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long /*flags*/) {
  const int file = static_cast<int>(handle);
  if ((type == CU_MEM_HANDLE_TYPE_FABRIC) != (Origin::of(file).onFabric != 0))
    return CUDA_ERROR_INVALID_VALUE;
  if (type != CU_MEM_HANDLE_TYPE_FABRIC) return resultOf((*static_cast<int*>(key) = dup(file)) >= 0);
  const FabricHandle exported{getpid(), file};
  std::memcpy(key, &exported, sizeof exported);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* key,
                                        CUmemAllocationHandleType type) {
  int file = -1;
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    FabricHandle imported{};
    std::memcpy(&imported, key, sizeof imported);
    file = open(pathOf(imported.process, imported.file).c_str(), O_RDWR | O_CLOEXEC);
  } else {
    file = fcntl(static_cast<int>(reinterpret_cast<intptr_t>(key)), F_DUPFD_CLOEXEC, 0);
  }
  *handle = file;
  return resultOf(file >= 0);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/, CUdeviceptr /*hint*/,
                             unsigned long long /*flags*/) {
  *address = reinterpret_cast<CUdeviceptr>(mapGuarded(bytes, PROT_NONE));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  unmapGuarded(pointerTo(address), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t /*offset*/, CUmemGenericAllocationHandle handle,
                  unsigned long long /*flags*/) {
  const int file = static_cast<int>(handle);
  const int owner = Origin::of(file).device;
  const int64_t access = owner == kHost || owner == currentDevice()
                             ? int64_t{kWorks}
                             : setting("EPCCL_TEST_EMULATED_PEER_ACCESS", kWorks);
  if (access == kRefused) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const int flags = MAP_FIXED | (access == kLosesWrites ? MAP_PRIVATE : MAP_SHARED);
  return resultOf(lseek(file, 0, SEEK_END) == static_cast<off_t>(bytes) &&
                  mmap(pointerTo(address), bytes, PROT_NONE, flags, file, 0) != MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t /*count*/) {
  if (access->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return CUDA_SUCCESS;
  remember(pointerTo(address), bytes, MemoryKind::kDevice, access->location.id);
  return resultOf(mprotect(pointerTo(address), bytes, PROT_READ | PROT_WRITE) == 0);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  forget(pointerTo(address));
  return resultOf(mmap(pointerTo(address), bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
                       0) != MAP_FAILED);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  const std::optional<Allocation> found = findAllocation(pointerTo(address));
  for (unsigned index = 0; index < count; ++index) {
    int& value = *static_cast<int*>(values[index]);
    value = 0;
    if (!found) continue;
    if (attributes[index] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) value = found->device;
    if (attributes[index] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      value = found->kind == MemoryKind::kDevice ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    }
  }
  return CUDA_SUCCESS;
}
