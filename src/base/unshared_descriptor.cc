#include "base/unshared_descriptor.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <charconv>
#include <cstring>
#include <mutex>

#include "base/descriptor.h"
#include "base/error.h"

namespace epccl {
namespace {

using Entry = UnsharedDescriptor::Entry;

// A list that owns nothing, so it outlives every other static object and leaves nothing behind an unloading.
constinit std::mutex mutex;
constinit Entry* first = nullptr;
constinit dev_t unsharedDevice = 0;
constinit std::atomic<unsigned> forks = 0;

// The number stays taken, because the child's copy of its owner may still close it.
void replace(int fd, int& dead) {
  if (dead >= 0) {
    dup3(dead, fd, O_CLOEXEC);
    return;
  }
  close(fd);  // first, so that there is room even at the limit on descriptors
  const int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (made < 0) return;
  dead = fd;
  if (made != dead) {
    dup3(made, dead, O_CLOEXEC);
    close(made);
  }
}

// Without allocating, which the child of a process with threads may not do.
void replaceDevice(int& dead) {
  const Descriptor folder(open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) char entries[4096];
  for (ssize_t bytes = 0; (bytes = getdents64(folder.get(), entries, sizeof entries)) > 0;) {
    for (ssize_t offset = 0; offset < bytes;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries + offset);
      offset += entry->d_reclen;
      int fd = -1;
      std::from_chars(entry->d_name, entry->d_name + std::strlen(entry->d_name), fd);
      struct stat status {};
      if (fstat(fd, &status) == 0 && S_ISCHR(status.st_mode) && status.st_rdev == unsharedDevice)
        replace(fd, dead);
    }
  }
}

void replaceAllInChild() {
  ++forks;
  int dead = -1;
  for (const Entry* entry = first; entry != nullptr; entry = entry->next) replace(entry->fd, dead);
  if (unsharedDevice != 0) replaceDevice(dead);
  mutex.unlock();
}

// The C library forgets the handlers when it unloads the library that they are in.
void watchForks() {
  static const int error = pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, replaceAllInChild);
  if (error != 0) fail(ncclSystemError, "pthread_atfork: {}", errnoText(error));
}

}  // namespace

UnsharedDescriptor::UnsharedDescriptor(const std::function<int()>& open) {
  watchForks();
  auto entry = std::make_unique<Entry>();
  const std::lock_guard lock(mutex);
  entry->fd = open();
  if (entry->fd < 0) return;
  entry->next = first;
  if (first != nullptr) first->previous = entry.get();
  first = entry.get();
  entry_.reset(entry.release());
}

void UnsharedDescriptor::Close::operator()(Entry* entry) const noexcept {
  const std::unique_ptr<Entry> owner(entry);
  const std::lock_guard lock(mutex);
  (entry->previous != nullptr ? entry->previous->next : first) = entry->next;
  if (entry->next != nullptr) entry->next->previous = entry->previous;
  close(entry->fd);
}

void unshareDevice(int fd) {
  watchForks();
  const std::lock_guard lock(mutex);
  if (struct stat status{}; fstat(fd, &status) == 0 && S_ISCHR(status.st_mode))
    unsharedDevice = status.st_rdev;
}

unsigned forkCount() {
  watchForks();
  return forks.load(std::memory_order_relaxed);
}

}  // namespace epccl
