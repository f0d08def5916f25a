#include "net/verbs/device.h"

#include <endian.h>

#include <algorithm>
#include <bit>
#include <filesystem>

#include "base/error.h"
#include "base/name_filter.h"
#include "base/settings.h"
#include "net/interface/sysfs.h"
#include "net/verbs/rma_endpoint.h"

namespace epccl::net::verbs {
namespace {

// The kernel's "800 Gb/sec (4X XDR)" knows speeds that the port's attributes have no room for. In those,
// width and speed are each one bit of a mask.
int megabitsOf(const Port& port, const ibv_port_attr& state) {
  const std::string rate =
      firstLineOf(fmt::format("{}/ports/{}/rate", port.adapter->sysfsPath(), port.number));
  if (const long gigabits = std::strtol(rate.c_str(), nullptr, 10); gigabits > 400)
    return static_cast<int>(gigabits * 1000);
  constexpr std::array kLanes{1, 4, 8, 12, 2};
  constexpr std::array kLaneMegabits{2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
  const auto width = static_cast<size_t>(std::countr_zero(state.active_width));
  const auto speed = static_cast<size_t>(std::countr_zero(state.active_speed));
  return kLanes[width < kLanes.size() ? width : 0] * kLaneMegabits[std::min(speed, kLaneMegabits.size() - 1)];
}

void surveyAdapter(ibv_device* device, const NameFilter& filter, Survey& survey) {
  if (device->transport_type != IBV_TRANSPORT_IB) {
    survey.skipped.push_back(fmt::format("{} is neither InfiniBand nor RoCE", device->name));
    return;
  }
  const auto adapter = std::make_shared<Adapter>(device);
  for (int number = 1; number <= adapter->limits().phys_port_cnt; ++number) {
    const Port port{adapter, static_cast<uint8_t>(number)};
    if (!filter.admits(adapter->name(), number)) {
      survey.skipped.push_back(
          fmt::format("{} is left out by {}", port.name(), settings::describe("EPCCL_IB_HCA")));
    } else if (adapter->queryPort(port.number).state != IBV_PORT_ACTIVE) {
      survey.skipped.push_back(port.name() + " is down (check its cable, switch and subnet manager)");
    } else if (adapter->gidTable(port.number).empty()) {
      survey.skipped.push_back(port.name() + " has no GID (give its network interface an address)");
    } else {
      survey.usable.push_back(port);
    }
  }
}

// A container sees the host's devices there, with or without the means to use them.
bool kernelShowsDevices() {
  std::error_code absent;
  return std::filesystem::directory_iterator("/sys/class/infiniband", absent) !=
         std::filesystem::directory_iterator();
}

}  // namespace

Survey surveyPorts() {
  const NameFilter filter = NameFilter::ofSetting("EPCCL_IB_HCA");
  std::string why;
  if (Library::find(&why) == nullptr) return {.skipped = {why}, .sawHardware = kernelShowsDevices()};
  int count = 0;
  const Owned<ibv_device*> list(ibv().getDeviceList(&count));
  if (!list || count == 0) {
    if (!kernelShowsDevices()) return {.skipped = {"the kernel shows no RDMA device"}};
    return {
        .skipped = {"libibverbs lists none of the devices in /sys/class/infiniband (install their provider "
                    "from rdma-core, and give a container /dev/infiniband)"},
        .sawHardware = true};
  }

  Survey survey{.sawHardware = true};
  for (ibv_device* device : std::span(list.get(), static_cast<size_t>(count))) {
    try {
      surveyAdapter(device, filter, survey);
    } catch (const Error& error) {
      survey.skipped.emplace_back(error.what());
    }
  }
  // The same order on every node, since equal indices are taken to share a rail. It is also NCCL's, whose
  // own transports are given the plugin's numbers.
  const auto key = [](const Port& port) {
    const std::string& path = port.adapter->pciPath();
    return std::tuple(path.empty(), busIdOf(path), port.adapter->name(), port.number);
  };
  std::sort(survey.usable.begin(), survey.usable.end(),
            [&](const Port& a, const Port& b) { return key(a) < key(b); });
  return survey;
}

DeviceInfo infoOf(const Port& port) {
  const Adapter& adapter = *port.adapter;
  const ibv_port_attr state = adapter.queryPort(port.number);
  const bool isDataDirect = !adapter.dataDirectPath().empty();
  return {.transport = Transport::kVerbs,
          .name = port.name(),
          .pciPath = isDataDirect ? adapter.dataDirectPath() : adapter.pciPath(),
          .guid = be64toh(adapter.limits().sys_image_guid),
          .port = port.number,
          .isInfiniBand = state.link_layer == IBV_LINK_LAYER_INFINIBAND,
          .megabitsPerSecond = megabitsOf(port, state),
          // A software device copies with the CPU, whatever module is loaded.
          .gpuByPeerMemory = !adapter.pciPath().empty() && peerMemoryLoaded(),
          .gpuByDmaBuf = adapter.takesDmaBuf(),
          .isDataDirect = isDataDirect};
}

VerbsDevice::VerbsDevice(const Port& port, DeviceInfo info, const SocketAddress& listenAddress)
    : Device(std::move(info), listenAddress), port_(port) {}

std::unique_ptr<RmaEndpoint> VerbsDevice::makeRmaEndpoint(const RmaConfig& config) {
  return verbs::makeRmaEndpoint(shared_from_this(), port_, config);
}

std::vector<std::shared_ptr<Device>> openDevices(const std::vector<Port>& ports) {
  const SocketAddress listenAddress = socketInterfaces().front().address;
  std::vector<std::shared_ptr<Device>> devices;
  devices.reserve(ports.size());
  for (const Port& port : ports) {
    // Each function of a card calls its port 1, and NCCL takes equal GUIDs and ports for one cable.
    DeviceInfo info = infoOf(port);
    info.port = 1 + static_cast<int>(std::ranges::count(
                        devices, info.guid, [](const auto& earlier) { return earlier->info().guid; }));
    devices.push_back(std::make_shared<VerbsDevice>(port, std::move(info), listenAddress));
  }
  return devices;
}

}  // namespace epccl::net::verbs
