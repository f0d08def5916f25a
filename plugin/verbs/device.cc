#include "plugin/verbs/device.h"

#include "net/verbs/device.h"
#include "plugin/verbs/carrier.h"
#include "plugin/verbs/receiver.h"
#include "plugin/verbs/sender.h"

namespace epccl::plugin::verbs {
namespace {

constexpr uint32_t kMellanox = 0x02c9;

class WriteDevice final : public Device {
 public:
  explicit WriteDevice(const std::shared_ptr<net::Device>& nic)
      : Device(nic), port_(dynamic_cast<const net::verbs::VerbsDevice&>(*nic).port()) {}

  [[nodiscard]] size_t largestGroup() const override { return kLargestGroup; }
  [[nodiscard]] bool isConnectX() const override { return port_.adapter->limits().vendor_id == kMellanox; }

  std::shared_ptr<const Region> registerMemory(const Memory& memory) override {
    return port_.adapter->registerMemory(memory);
  }

  std::unique_ptr<Sender> makeSender(const SocketAddress& peer, const Options& options) override {
    return std::make_unique<WriteSender>(shared_from_this(), port_, peer, options);
  }

  std::unique_ptr<Receiver> makeReceiver(const SocketAddress& peer, const Options& options,
                                         const Details& sender) override {
    return std::make_unique<WriteReceiver>(shared_from_this(), port_, peer, options, sender);
  }

  std::unique_ptr<Carrier> makeCarrier(Team& team) override { return verbs::makeCarrier(port_, team); }

 private:
  Port port_;
};

}  // namespace

std::shared_ptr<Device> makeDevice(const std::shared_ptr<net::Device>& nic) {
  return std::make_shared<WriteDevice>(nic);
}

}  // namespace epccl::plugin::verbs
