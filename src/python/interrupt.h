// Ctrl-C during a call that waits on the host. Python raises KeyboardInterrupt only once the call has
// returned.
#pragma once

#include "epccl.h"

namespace epccl::python {

// While one lives on the main thread, a SIGINT that is going to raise KeyboardInterrupt aborts the
// communicator, unless the call ends soon by itself. Create and destroy it with the GIL.
class Interruptible {
 public:
  explicit Interruptible(epcclComm_t comm);
  ~Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;

 private:
  bool watching_ = false;
};

}  // namespace epccl::python
