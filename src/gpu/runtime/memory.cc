#include "gpu/runtime/memory.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/unshared_descriptor.h"
#include "gpu/runtime/check.h"
#include "gpu/runtime/driver.h"
#include "protocol/portable.h"

namespace epccl::gpu {
namespace {

static_assert(sizeof(FabricKey) == sizeof(CUmemFabricHandle));

int attributeOf(const Device& device, CUdevice_attribute name) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, name, device.context().device()), "cuDeviceGetAttribute");
  return value;
}

Descriptor adoptExported(int exported) {
  Descriptor owned(exported);
  // A program started from this one would keep the memory alive.
  if (::fcntl(exported, F_SETFD, FD_CLOEXEC) != 0) failErrno("cannot mark GPU memory close-on-exec");
  // So would a forked one, through copies that the driver has made. It cannot use CUDA anyway.
  unshareDevice(exported);
  return owned;
}

class Block : public Memory {
 public:
  Block(std::shared_ptr<Device> device, size_t bytes) : device_(std::move(device)), bytes_(bytes) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  std::byte* data() const override { return static_cast<std::byte*>(data_); }
  size_t bytes() const override { return bytes_; }

  virtual void vacate(size_t /*stubBytes*/) {
    fail(ncclInternalError, "this kind of memory cannot be vacated");
  }
  virtual void refill(Sharing /*sharing*/) {}

 protected:
  std::shared_ptr<Device> device_;
  size_t bytes_;
  void* data_ = nullptr;
};

class PrivateBlock final : public Block {
 public:
  PrivateBlock(std::shared_ptr<Device> device, size_t bytes) : Block(std::move(device), bytes) {
    data_ = device_->allocate(max<size_t>(bytes, 1));
  }
  ~PrivateBlock() override { device_->free(data_); }
};

class PinnedBlock final : public Block {
 public:
  PinnedBlock(std::shared_ptr<Device> device, size_t bytes) : Block(std::move(device), bytes) {
    data_ = device_->allocatePinned(max<size_t>(bytes, 1));
    std::memset(data_, 0, bytes);
  }
  ~PinnedBlock() override { device_->recyclePinned(data_, max<size_t>(bytes_, 1)); }
};

class PinnedPages final : public Block {
 public:
  PinnedPages(std::shared_ptr<Device> device, size_t bytes) : Block(std::move(device), bytes) {
    data_ = device_->allocatePages(bytes);
  }
  ~PinnedPages() override {
    if (isVacant_) {
      munmap(data_, bytes_);
    } else {
      device_->recyclePages(data_, bytes_);
    }
  }

  void vacate(size_t /*stubBytes*/) override {
    if (!isVacant_) device_->unpin(data_, bytes_);
    isVacant_ = true;
  }
  void refill(Sharing /*sharing*/) override {
    if (isVacant_) device_->pin(data_, bytes_);
    isVacant_ = false;
  }

 private:
  bool isVacant_ = false;
};

// One view of physical memory that the driver keeps until its last view, handle and descriptor are gone. It
// is built in steps, so that the destructor can undo those that succeeded.
class SharedBlock final : public Block {
 public:
  SharedBlock(std::shared_ptr<Device> device, size_t bytes, Sharing sharing)
      : Block(std::move(device), bytes), sharing_(sharing) {}

  ~SharedBlock() override {
    const SetupScope scope(device_->context());
    release();
    if (address_ != 0) warnIfFailed(driver().cuMemAddressFree(address_, bytes_), "cuMemAddressFree");
  }

  // If it fails, the block keeps what it has.
  void create(Sharing sharing, bool forNic = false) {
    isForNic_ = forNic;
    const CUmemAllocationProp properties = describe(sharing);
    check(driver().cuMemGetAllocationGranularity(&granularity_, &properties,
                                                 CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "cuMemGetAllocationGranularity");
    const size_t rounded = roundUp(max<size_t>(bytes_, 1), granularity_);
    CUmemGenericAllocationHandle made = 0;
    const CUresult result =
        rounded < bytes_ ? CUDA_ERROR_OUT_OF_MEMORY : driver().cuMemCreate(&made, rounded, &properties, 0);
    if (result != CUDA_SUCCESS) {
      fail(ncclUnhandledCudaError, "cannot allocate {} bytes of shared {}memory on GPU {}: {}", bytes_,
           sharing == Sharing::kHost ? "host " : "", device_->traits().ordinal, errorText(result));
    }
    release();
    sharing_ = sharing;
    handle_ = made;
    hasHandle_ = true;
    bytes_ = rounded;
  }

  [[nodiscard]] Sharing sharing() const { return sharing_; }

  ShareableHandle exportHandle() const {
    const auto exported = [&](auto key) {
      check(driver().cuMemExportToShareableHandle(&key, handle_, handleTypeOf(sharing_), 0),
            "cuMemExportToShareableHandle");
      return key;
    };
    if (sharing_ == Sharing::kFabric) return {exported(FabricKey{}), bytes_};
    return {adoptExported(exported(-1)), bytes_};
  }

  // Once mapped. Empty if the driver has none to give.
  Descriptor exportDmaBuf(bool overPcie) const {
    int exported = -1;
    const CUresult result = driver().cuMemGetHandleForAddressRange(
        &exported, address_, bytes_, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD,
        overPcie ? CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE : 0);
    return result == CUDA_SUCCESS ? adoptExported(exported) : Descriptor();
  }

  void import(const ShareableHandle& theirs) {
    isPeers_ = true;
    void* const shareable =
        sharing_ == Sharing::kFabric
            ? const_cast<FabricKey*>(&std::get<FabricKey>(theirs.key))
            : reinterpret_cast<void*>(static_cast<uintptr_t>(std::get<Descriptor>(theirs.key).get()));
    checkAccess(driver().cuMemImportFromShareableHandle(&handle_, shareable, handleTypeOf(sharing_)),
                "cuMemImportFromShareableHandle");
    hasHandle_ = true;
  }

  void map() {
    if (address_ == 0) check(driver().cuMemAddressReserve(&address_, bytes_, 0, 0, 0), "cuMemAddressReserve");
    data_ = reinterpret_cast<void*>(address_);
    mapOnceMore(bytes_);
  }

  // The stub is one granule, again and again.
  void vacate(size_t stubBytes) override {
    const SetupScope scope(device_->context());
    release();
    if (stubBytes == 0) return;
    const CUmemAllocationProp properties = describe(sharing_);
    check(driver().cuMemCreate(&handle_, granularity_, &properties, 0), "cuMemCreate");
    hasHandle_ = true;
    while (mappedBytes_ < stubBytes) mapOnceMore(granularity_);
  }

  void refill(Sharing sharing) override {
    const SetupScope scope(device_->context());
    create(isForNic_ ? sharing_ : sharing, isForNic_);
    map();
  }

 private:
  CUmemAllocationProp describe(Sharing sharing) const {
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = handleTypeOf(sharing);
    properties.location = sharing == Sharing::kHost ? nearestHost() : location();
    properties.allocFlags.gpuDirectRDMACapable = isForNic_ ? 1 : 0;
    return properties;
  }

  void mapOnceMore(size_t handleBytes) {
    checkAccess(driver().cuMemMap(address_ + mappedBytes_, handleBytes, 0, handle_, 0), "cuMemMap");
    mappedBytes_ += handleBytes;
    openTo(location());
    if (sharing_ == Sharing::kHost) openTo(nearestHost());  // the driver may copy with the CPU
  }

  void release() noexcept {
    if (mappedBytes_ != 0)
      warnIfFailed(driver().cuMemUnmap(address_, std::exchange(mappedBytes_, 0)), "cuMemUnmap");
    if (std::exchange(hasHandle_, false)) warnIfFailed(driver().cuMemRelease(handle_), "cuMemRelease");
  }

  void openTo(CUmemLocation user) const {
    const CUmemAccessDesc access{user, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    checkAccess(driver().cuMemSetAccess(address_, mappedBytes_, &access, 1), "cuMemSetAccess");
  }

  static CUmemAllocationHandleType handleTypeOf(Sharing sharing) {
    return sharing == Sharing::kFabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }

  CUmemLocation nearestHost() const {
    CUmemLocation host{};
    host.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
    host.id = max(attributeOf(*device_, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID), 0);
    return host;
  }

  CUmemLocation location() const {
    CUmemLocation here{};
    here.type = CU_MEM_LOCATION_TYPE_DEVICE;
    here.id = device_->traits().ordinal;
    return here;
  }

  // The owner's GPU may be hidden from this process, so trying is the only way to learn of peer access.
  void checkAccess(CUresult result, const char* what) const {
    if (!isPeers_ || sharing_ != Sharing::kMachine || result == CUDA_SUCCESS ||
        result == CUDA_ERROR_OUT_OF_MEMORY)
      return check(result, what);
    fail(ncclUnhandledCudaError,
         "GPU {} cannot map a peer's memory ({}: {}); the two GPUs need peer access, which "
         "`nvidia-smi topo -p2p r` shows",
         device_->traits().ordinal, what, errorText(result));
  }

  Sharing sharing_;
  CUmemGenericAllocationHandle handle_ = 0;
  bool hasHandle_ = false;
  CUdeviceptr address_ = 0;
  size_t mappedBytes_ = 0;
  size_t granularity_ = 0;
  bool isPeers_ = false;
  bool isForNic_ = false;
};

// Whether the address lies in a range that is set aside and that the host cannot touch, as all of the
// driver's are. Host memory and stray pointers do not.
bool isReserved(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t start = 0;
    uintptr_t end = 0;
    char readable = 0;
    if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %c", &start, &end, &readable) != 3) break;
    if (address < end) return address >= start && readable == '-';
  }
  return false;
}

}  // namespace

std::unique_ptr<Memory> DeviceAllocator::allocate(size_t bytes) {
  return std::make_unique<PrivateBlock>(device_, bytes);
}

std::unique_ptr<Memory> DeviceAllocator::allocateHost(size_t bytes) {
  return std::make_unique<PinnedBlock>(device_, bytes);
}

std::unique_ptr<Memory> DeviceAllocator::allocateHostPages(size_t bytes) {
  return std::make_unique<PinnedPages>(device_, bytes);
}

std::unique_ptr<Memory> DeviceAllocator::allocatePages(size_t bytes) {
  const SetupScope scope(device_->context());
  auto block = std::make_unique<SharedBlock>(device_, bytes, Sharing::kMachine);
  block->create(Sharing::kMachine);
  block->map();
  return block;
}

ShareableHandle DeviceAllocator::shareAgain(const Memory& shareable) {
  const SetupScope scope(device_->context());
  const auto& block = static_cast<const SharedBlock&>(shareable);
  if (block.sharing() != sharing_) {
    fail(ncclInvalidUsage,
         "memory from epcclMemAlloc cannot be shared with the new ranks, whose GPUs lack the peer access or "
         "the "
         "NVLink for which it was made");
  }
  return block.exportHandle();
}

void DeviceAllocator::vacate(Memory& block, size_t stubBytes) {
  static_cast<Block&>(block).vacate(stubBytes);
}
void DeviceAllocator::refill(Memory& block) { static_cast<Block&>(block).refill(sharing_); }

Descriptor DeviceAllocator::dmaBufOf(const Memory& forNic, bool overPcie) {
  const SetupScope scope(device_->context());
  return static_cast<const SharedBlock&>(forNic).exportDmaBuf(overPcie);
}

ShareableMemory DeviceAllocator::allocateShareable(size_t bytes) {
  const SetupScope scope(device_->context());
  auto block = std::make_unique<SharedBlock>(device_, bytes, sharing_);
  block->create(sharing_);
  ShareableHandle handle = block->exportHandle();
  block->map();
  return {std::move(block), std::move(handle)};
}

std::unique_ptr<Memory> DeviceAllocator::map(const ShareableHandle& handle) {
  const SetupScope scope(device_->context());
  auto block = std::make_unique<SharedBlock>(device_, handle.bytes, sharing_);
  block->import(handle);
  block->map();
  return block;
}

void DeviceAllocator::copyWords(std::span<const WordCopy> copies) {
  const PinnedBlock list(device_, copies.size_bytes());
  std::memcpy(list.data(), copies.data(), copies.size_bytes());
  const SetupScope scope(device_->context());
  copier_({reinterpret_cast<const WordCopy*>(list.data()), copies.size()}, device_->stream());
  check(cudaStreamSynchronize(device_->stream()), "using peer access (EPCCL_P2P_DISABLE=1 does without)");
}

bool DeviceAllocator::setSharing(Sharing sharing) {
  sharing_ = sharing;
  return true;  // only allocating tells whether the driver grants it
}

NicMemory DeviceAllocator::allocateForNic(size_t bytes) {
  const SetupScope scope(device_->context());
  if (attributeOf(*device_, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) == 0) return {};
  auto block = std::make_unique<SharedBlock>(device_, bytes, Sharing::kMachine);
  block->create(Sharing::kMachine, true);
  block->map();
  Descriptor dmaBuf = block->exportDmaBuf(false);
#ifdef __x86_64__
  const bool ordered = attributeOf(*device_, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
                       CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;  // no other GPU reads link rings
#else
  const bool ordered = false;  // on Grace, rows may come over PCIe and flags over C2C, which nothing orders
#endif
  return {std::move(block), std::move(dmaBuf), !ordered};
}

void checkReachable(int ordinal, const void* pointer, const char* name) {
  // Fewer than cudaPointerGetAttributes asks for. The type is zero for memory that CUDA does not know.
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                      CU_POINTER_ATTRIBUTE_IS_MANAGED};
  unsigned type = 0;
  int owner = 0;
  unsigned managed = 0;
  void* values[] = {&type, &owner, &managed};
  check(driver().cuPointerGetAttributes(3, attributes, values, reinterpret_cast<CUdeviceptr>(pointer)),
        "cuPointerGetAttributes");
  if (managed != 0 || type == CU_MEMORYTYPE_HOST) return;
  if (type != CU_MEMORYTYPE_DEVICE) {
    if (isReserved(pointer)) {
      throw UnmappedError(
          ncclInvalidArgument,
          fmt::format("{} ({}) has no memory behind it; was it freed or unmapped?", name, pointer));
    }
    fail(ncclInvalidArgument, "{} ({}) is not device, managed or pinned memory, so GPU {} cannot use it",
         name, pointer, ordinal);
  }
  if (owner != ordinal) {
    fail(ncclInvalidArgument, "{} ({}) is memory of GPU {}, but the communicator is on GPU {}", name, pointer,
         owner, ordinal);
  }
}

}  // namespace epccl::gpu
