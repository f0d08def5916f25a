#include "base/unshared_descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <mutex>

#include "base/error.h"

namespace epccl {
namespace {

using Entry = UnsharedDescriptor::Entry;

// A list that owns nothing, so it outlives every other static object and leaves nothing behind an unloading.
constinit std::mutex mutex;
constinit Entry* first = nullptr;

// The numbers stay taken, because the child's copies of their owners may still close them.
void replaceAllInChild() {
  int dead = -1;
  for (const Entry* entry = first; entry != nullptr; entry = entry->next) {
    if (dead >= 0) {
      dup3(dead, entry->fd, O_CLOEXEC);
      continue;
    }
    close(entry->fd);  // first, so that there is room even at the limit on descriptors
    const int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (made < 0) continue;
    dead = entry->fd;
    if (made != dead) {
      dup3(made, dead, O_CLOEXEC);
      close(made);
    }
  }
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

}  // namespace epccl
