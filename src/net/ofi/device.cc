#include "net/ofi/device.h"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "base/error.h"
#include "base/log.h"
#include "base/name_filter.h"
#include "base/settings.h"
#include "net/interface/sysfs.h"
#include "net/ofi/rma_endpoint.h"
#include "net/ofi/sender.h"

namespace epccl::net::ofi {
namespace {

class OfiDevice final : public Device {
 public:
  OfiDevice(DeviceInfo info, const SocketAddress& listenAddress, const fi_info& nic)
      : Device(std::move(info), listenAddress), nic_(Library::get().copyInfo(&nic)) {
    if (!nic_) throw std::bad_alloc();
  }

  std::unique_ptr<RmaEndpoint> makeRmaEndpoint(const RmaConfig& config) override {
    return ofi::makeRmaEndpoint(shared_from_this(), *nic_, config);
  }

 private:
  Owned<fi_info> nic_;
};

// It asks for no order, and offers every mode that EFA or Slingshot demands. Null if nothing matches.
Owned<fi_info> query(const std::string& provider, uint64_t moreCapabilities) {
  const Library& library = Library::get();
  const Owned<fi_info> hints(library.copyInfo(nullptr));
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_MSG | FI_RMA | FI_LOCAL_COMM | FI_REMOTE_COMM | moreCapabilities;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->mr_mode =
      FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
  if (!provider.empty()) hints->fabric_attr->prov_name = strdup(provider.c_str());
  fi_info* found = nullptr;
  return Owned<fi_info>(
      library.getInfo(library.version, nullptr, nullptr, 0, hints.get(), &found) == 0 ? found : nullptr);
}

// A provider over sockets follows the setting for those. Sites set NCCL_IB_HCA for other NICs than these.
bool isAdmitted(const fi_info& nic, const std::vector<Interface>& interfaces) {
  const std::string_view name = nic.domain_attr->name;
  if (std::filesystem::exists(fmt::format("/sys/class/net/{}", name)))
    return std::ranges::count(interfaces, name, &Interface::name) != 0;
  return settings::isSetByTwin("EPCCL_IB_HCA") || NameFilter::ofSetting("EPCCL_IB_HCA").admits(name);
}

DeviceInfo describeNic(const fi_info& nic) {
  DeviceInfo info{.transport = Transport::kOfi, .name = nic.domain_attr->name};
  info.gpuByPeerMemory = (nic.caps & FI_HMEM) != 0;
  info.gpuByDmaBuf = info.gpuByPeerMemory && Library::get().version >= kVersionForDmaBufs;
  if (nic.nic == nullptr) return info;
  if (const fi_link_attr* link = nic.nic->link_attr)
    info.megabitsPerSecond = static_cast<int>(link->speed / 1'000'000);
  if (const fi_bus_attr* bus = nic.nic->bus_attr; bus != nullptr && bus->bus_type == FI_BUS_PCI) {
    const fi_pci_attr& pci = bus->attr.pci;
    info.pciPath = pciPathOf(fmt::format("/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id,
                                         pci.bus_id, pci.device_id, pci.function_id));
  }
  return info;
}

}  // namespace

std::vector<std::shared_ptr<Device>> openDevices(const std::string& provider) {
  Owned<fi_info> list = query(provider, 0);
  if (!list) {
    fail(ncclSystemError,
         "libfabric has no {} provider for reliable one-sided writes; see `fi_info` and FI_PROVIDER",
         provider.empty() ? "usable" : provider);
  }
  const std::string chosen = list->fabric_attr->prov_name;
  const uint64_t source = noticeOf(*list) == Notice::kDataAndSource ? FI_SOURCE : 0;
  Owned<fi_info> withGpus =
      Library::get().version >= kVersionForGpus ? query(chosen, source | FI_HMEM) : nullptr;
  if (withGpus || source != 0) list = withGpus ? std::move(withGpus) : query(chosen, source);

  // A NIC is listed once for each of its addresses and modes, the best first.
  const std::vector<Interface> interfaces = socketInterfaces();
  std::vector<std::shared_ptr<Device>> devices;
  for (const fi_info* nic = list.get(); nic != nullptr; nic = nic->next) {
    const auto isListed = [&](const auto& device) { return device->info().name == nic->domain_attr->name; };
    if (nic->fabric_attr->prov_name == chosen && isAdmitted(*nic, interfaces) &&
        std::ranges::none_of(devices, isListed))
      devices.push_back(std::make_shared<OfiDevice>(describeNic(*nic), interfaces.front().address, *nic));
  }
  if (devices.empty())
    fail(ncclSystemError, "EPCCL_IB_HCA or EPCCL_SOCKET_IFNAME leaves libfabric's {} provider no NIC",
         chosen);
  // The same order on every node, since equal indices are taken to share a rail.
  std::ranges::sort(devices, {}, [](const auto& device) {
    return std::pair(busIdOf(device->info().pciPath), std::string_view(device->info().name));
  });
  logInfo("libfabric's provider is {}", chosen);
  return devices;
}

}  // namespace epccl::net::ofi
