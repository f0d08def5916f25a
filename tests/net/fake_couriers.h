// Carries the stand-in's requests between processes, over Unix sockets in a folder that they share.
#pragma once

#include <list>
#include <set>
#include <thread>

#include "base/descriptor.h"
#include "net/fake_wire.h"

namespace epccl::fake_verbs {

// A thread for each other process takes requests there, one at a time, and a thread there applies them. As
// with a NIC, neither needs the program's help.
class Couriers {
 public:
  explicit Couriers(std::string folder);
  ~Couriers();

  [[nodiscard]] uint32_t pairNumber(uint32_t serial) const {
    return process_ << kProcessShift | serial % (1U << kProcessShift);
  }

 private:
  struct Line {
    Descriptor socket;
    std::jthread thread;
  };

  void openLines(const std::stop_token& stop);

  std::string folder_;
  Descriptor listener_;
  uint32_t process_ = 0;
  std::set<uint32_t> called_;
  std::list<Line> lines_;
  std::jthread opener_;
};

}  // namespace epccl::fake_verbs
