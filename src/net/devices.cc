#include "net/devices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "net/ofi/device.h"
#include "net/tcp/device.h"
#include "net/verbs/device.h"

namespace epccl::net {
namespace {

// What is wrong with each transport that is better than TCP.
struct Obstacles {
  std::vector<std::string> reasons;
  bool leaveHardwareIdle = false;  // Although no setting asks for that.
};

// libfabric's "efa" or "cxi" if the kernel shows such a NIC, and otherwise empty.
std::string vendorProvider(const std::string& sysfs) {
  namespace fs = std::filesystem;
  std::error_code absent;
  if (fs::directory_iterator(sysfs + "/class/cxi", absent) != fs::directory_iterator()) return "cxi";
  for (const fs::directory_entry& device : fs::directory_iterator(sysfs + "/class/infiniband", absent)) {
    if (fs::read_symlink(device.path() / "device/driver", absent).filename() == "efa") return "efa";
  }
  return {};
}

// Empty if there is none.
Devices openRdmaDevices(const std::string& sysfs, Obstacles& obstacles) {
  const bool isAutomatic = settings::choice("EPCCL_TRANSPORT") == "auto";
  if (const std::string provider = isAutomatic ? vendorProvider(sysfs) : ""; !provider.empty()) {
    try {
      return ofi::openDevices(provider);
    } catch (const Error& error) {
      obstacles = {{error.what()}, true};
    }
  }
  if (settings::flag("EPCCL_IB_DISABLE")) {
    obstacles.reasons.push_back(settings::describe("EPCCL_IB_DISABLE"));
    return {};
  }
  const verbs::Survey survey = verbs::surveyPorts();
  if (!survey.usable.empty()) return verbs::openDevices(survey.usable);
  obstacles.reasons.insert(obstacles.reasons.end(), survey.skipped.begin(), survey.skipped.end());
  obstacles.leaveHardwareIdle |= survey.sawHardware;
  return {};
}

std::string warningFor(const Obstacles& obstacles) {
  return fmt::format(
      "using TCP, which is far slower, although this machine has RDMA hardware: {}. If TCP is meant, set "
      "EPCCL_TRANSPORT=tcp",
      fmt::join(obstacles.reasons, "; "));
}

}  // namespace

bool wantsLibfabric(const std::string& sysfs) {
  const std::string wanted = settings::choice("EPCCL_TRANSPORT");
  return wanted == "ofi" || (wanted == "auto" && !vendorProvider(sysfs).empty());
}

std::string unusedRdmaWarning(const std::string& sysfs) {
  Obstacles obstacles;
  const bool takesTcp =
      settings::choice("EPCCL_TRANSPORT") == "auto" && openRdmaDevices(sysfs, obstacles).empty();
  return takesTcp && obstacles.leaveHardwareIdle ? warningFor(obstacles) : "";
}

Devices openDevicesOf(const std::string& sysfs) {
  const std::string wanted = settings::choice("EPCCL_TRANSPORT");
  if (wanted == "tcp") return tcp::openDevices();
  if (wanted == "ofi")
    return ofi::openDevices(std::getenv("FI_PROVIDER") != nullptr ? "" : vendorProvider(sysfs));

  Obstacles obstacles;
  if (Devices devices = openRdmaDevices(sysfs, obstacles); !devices.empty()) return devices;
  const std::string why = fmt::to_string(fmt::join(obstacles.reasons, "; "));
  if (wanted == "verbs") fail(ncclSystemError, "EPCCL_TRANSPORT=verbs, but no RDMA port is usable: {}", why);
  if (obstacles.leaveHardwareIdle) logWarnOnce(warningFor(obstacles));
  logInfo("using TCP, because no RDMA port is usable: {}", why);
  return tcp::openDevices();
}

Devices openDevices() { return openDevicesOf(kSysfs); }

std::vector<DeviceInfo> infosOf(const Devices& devices) {
  std::vector<DeviceInfo> infos;
  for (const auto& device : devices) infos.push_back(device->info());
  return infos;
}

// A storage or front-end port is often as near as the compute NIC.
std::vector<size_t> worthUsing(std::span<const DeviceInfo> devices) {
  int64_t infiniBandLead = 0;
  for (const DeviceInfo& device : devices)
    infiniBandLead += (device.isInfiniBand ? 1 : -1) * int64_t{device.megabitsPerSecond};
  const bool takesInfiniBand = infiniBandLead >= 0 && std::ranges::any_of(devices, &DeviceInfo::isInfiniBand);
  std::vector<size_t> found;
  for (size_t index = 0; index < devices.size(); ++index) {
    if (devices[index].isInfiniBand == takesInfiniBand) found.push_back(index);
  }
  const auto speedOf = [&](size_t index) { return int64_t{devices[index].megabitsPerSecond}; };
  std::ranges::stable_sort(found, std::greater(), speedOf);
  const int64_t fastest = found.empty() ? 0 : speedOf(found.front());
  std::erase_if(found, [&](size_t index) { return 2 * speedOf(index) < fastest; });
  return found;
}

}  // namespace epccl::net
