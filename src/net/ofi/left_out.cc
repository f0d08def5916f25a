// In place of the transport, where the build had no headers for it.
#include "base/error.h"
#include "net/ofi/device.h"

namespace epccl::net::ofi {

std::vector<std::shared_ptr<Device>> openDevices(const std::string& /*provider*/) {
  fail(ncclSystemError, "epccl was built without libfabric; install libfabric-dev, and build it again");
}

}  // namespace epccl::net::ofi
