#include "cpu/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <limits>
#include <string>

#include "base/error.h"
#include "base/unshared_descriptor.h"

namespace epccl::cpu {
namespace {

uint64_t availableBytes() {
  std::ifstream info("/proc/meminfo");
  std::string name;
  for (uint64_t kibibytes = 0; info >> name >> kibibytes; std::getline(info, name)) {
    if (name == "MemAvailable:") return kibibytes << 10;
  }
  return std::numeric_limits<int64_t>::max();
}

// Some kernels undo a fallocate at any signal, so under a periodic timer it would never get through.
int allocateUndisturbed(int file, size_t offset, size_t bytes) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  const int error =
      fallocate(file, 0, static_cast<off_t>(offset), static_cast<off_t>(bytes)) == 0 ? 0 : errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return error;
}

// The kernel answers a memory file that is too large by killing a process, so the limits are checked here;
// between pieces too, because the other ranks are reserving at the same time.
void reserve(int file, size_t bytes) {
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    fail(ncclSystemError,
         "cannot reserve {} bytes of shared memory: files are limited to {}; raise ulimit -f", bytes,
         limit.rlim_cur);
  }
  constexpr size_t kPieceBytes = 16 << 20;
  for (size_t reserved = 0; reserved < bytes;) {
    if (const uint64_t available = availableBytes(); bytes - reserved > available) {
      fail(ncclSystemError, "cannot reserve {} bytes of shared memory: only {} are available", bytes,
           reserved + available);
    }
    const size_t piece = std::min(kPieceBytes, bytes - reserved);
    errno = allocateUndisturbed(file, reserved, piece);
    if (errno == 0) {
      reserved += piece;
    } else if (errno != EINTR) {
      failErrno("cannot reserve {} bytes of shared memory", bytes);
    }
  }
}

class Mapping final : public Memory {
 public:
  // Maps `file`, or fresh private pages if that is -1.
  Mapping(int file, size_t bytes) : bytes_(bytes) { place(file); }
  explicit Mapping(size_t bytes) : bytes_(bytes) { makeShareable(); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() override {
    if (data_ != nullptr) munmap(data_, bytes_);
  }

  std::byte* data() const override { return data_; }
  size_t bytes() const override { return bytes_; }

  void makeShareable() {
    isShareable_ = true;
    UnsharedDescriptor file([] { return memfd_create("epccl", MFD_CLOEXEC); });
    if (!file) failErrno("cannot create shared memory");
    reserve(file.get(), bytes_);
    place(file.get());
    file_ = std::move(file);
  }

  ShareableHandle handle() const {
    Descriptor copy(fcntl(file_.get(), F_DUPFD_CLOEXEC, 0));
    if (!copy) failErrno("cannot share memory (the limit on descriptors is `ulimit -n`)");
    return {std::move(copy), bytes_};
  }

  // Private pages take no memory until they are touched.
  void vacate() {
    place(-1);
    file_ = {};
  }
  void refill() { isShareable_ ? makeShareable() : place(-1); }

 private:
  void place(int file) {
    if (bytes_ == 0) return;
    const int flags =
        (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (data_ != nullptr ? MAP_FIXED : 0);
    void* address = mmap(data_, bytes_, PROT_READ | PROT_WRITE, flags, file, 0);
    if (address == MAP_FAILED) failErrno("cannot map {} bytes of host memory", bytes_);
    data_ = static_cast<std::byte*>(address);
    madvise(data_, bytes_, MADV_DONTFORK);
  }

  std::byte* data_ = nullptr;
  size_t bytes_;
  bool isShareable_ = false;
  UnsharedDescriptor file_;  // of a shareable block, for ranks that join later
};

}  // namespace

std::unique_ptr<Memory> HostAllocator::allocate(size_t bytes) { return std::make_unique<Mapping>(-1, bytes); }

ShareableMemory HostAllocator::allocateShareable(size_t bytes) {
  auto block = std::make_unique<Mapping>(bytes);
  ShareableHandle handle = block->handle();
  return {std::move(block), std::move(handle)};
}

ShareableHandle HostAllocator::shareAgain(const Memory& shareable) {
  return static_cast<const Mapping&>(shareable).handle();
}

void HostAllocator::vacate(Memory& block, size_t /*stubBytes*/) { static_cast<Mapping&>(block).vacate(); }
void HostAllocator::refill(Memory& block) { static_cast<Mapping&>(block).refill(); }

std::unique_ptr<Memory> HostAllocator::map(const ShareableHandle& handle) {
  const int file = std::get<Descriptor>(handle.key).get();
  struct stat status {};
  if (fstat(file, &status) != 0) failErrno("cannot inspect a peer's shared memory");
  if (static_cast<uint64_t>(status.st_size) < handle.bytes) {
    fail(ncclSystemError, "a peer's shared memory holds {} bytes, not {}", status.st_size, handle.bytes);
  }
  return std::make_unique<Mapping>(file, handle.bytes);
}

void HostAllocator::copy(void* to, const void* from, size_t bytes) {
  if (bytes == sizeof(uint64_t) && reinterpret_cast<uintptr_t>(from) % sizeof(uint64_t) == 0) {
    // It may be a counter that a call on another thread is adding to.
    const uint64_t word = __atomic_load_n(static_cast<const uint64_t*>(from), __ATOMIC_RELAXED);
    std::memcpy(to, &word, sizeof word);
  } else if (bytes > 0) {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace epccl::cpu
