#pragma once

#include <functional>
#include <memory>

namespace epccl {

// Owns a file descriptor that a forked child does not keep open: there its number leads to a dead socket.
// Peers learn of a process's death from its sockets closing, which a data loader's workers would put off.
class UnsharedDescriptor {
 public:
  UnsharedDescriptor() = default;
  // Runs `open`, which must not wait, while no thread can fork. If it gives -1, errno is kept.
  explicit UnsharedDescriptor(const std::function<int()>& open);

  [[nodiscard]] int get() const { return entry_ ? entry_->fd : -1; }
  explicit operator bool() const { return entry_ != nullptr; }

  struct Entry {
    int fd = -1;
    Entry* previous = nullptr;
    Entry* next = nullptr;
  };

 private:
  struct Close {
    void operator()(Entry* entry) const noexcept;
  };
  std::unique_ptr<Entry, Close> entry_;
};

// From now on a forked child keeps no descriptor of the character device that `fd` leads to, whoever opened
// it. It is for one device.
void unshareDevice(int fd);

// Changes in a forked child. Unlike getpid(), it takes no system call.
unsigned forkCount();

}  // namespace epccl
