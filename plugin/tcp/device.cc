#include "plugin/tcp/device.h"

#include "base/error.h"
#include "plugin/tcp/carrier.h"
#include "plugin/tcp/connection.h"

namespace epccl::plugin::tcp {
namespace {

class SocketDevice final : public Device {
 public:
  using Device::Device;

  // Groups would need a clear-to-send for each message, or one tag could block the socket for the others.
  // That round trip would cost more than sharing a connection saves.
  [[nodiscard]] size_t largestGroup() const override { return 1; }

  std::shared_ptr<const Region> registerMemory(const Memory& memory) override {
    if (memory.onGpu) fail(ncclInvalidArgument, "TCP cannot reach GPU memory; stage it through the host");
    const auto begin = reinterpret_cast<uintptr_t>(memory.data);
    return std::make_shared<Region>(Region{.begin = begin, .end = begin + memory.bytes});
  }

  std::unique_ptr<Sender> makeSender(const SocketAddress& peer, const Options& /*options*/) override {
    return std::make_unique<SocketSender>(shared_from_this(), peer);
  }

  std::unique_ptr<Receiver> makeReceiver(const SocketAddress& peer, const Options& /*options*/,
                                         const Details& /*sender*/) override {
    return std::make_unique<SocketReceiver>(shared_from_this(), peer);
  }

  std::unique_ptr<Carrier> makeCarrier(Team& team) override { return tcp::makeCarrier(team); }
};

}  // namespace

std::shared_ptr<Device> makeDevice(std::shared_ptr<net::Device> nic) {
  return std::make_shared<SocketDevice>(std::move(nic));
}

}  // namespace epccl::plugin::tcp
