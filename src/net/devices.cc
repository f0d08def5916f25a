#include "net/devices.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "net/tcp/device.h"
#include "net/verbs/device.h"

namespace epccl::net {
namespace {

std::string reasonsOf(const verbs::Survey& survey) {
  std::string why;
  for (const std::string& reason : survey.skipped) why += (why.empty() ? "" : "; ") + reason;
  return why;
}

}  // namespace

std::string unusedRdmaWarning() {
  if (settings::choice("EPCCL_TRANSPORT") != "auto" || settings::flag("EPCCL_IB_DISABLE")) return {};
  const verbs::Survey survey = verbs::surveyPorts();
  if (!survey.sawHardware || !survey.usable.empty()) return {};
  return fmt::format(
      "using TCP, which is far slower, although this machine has RDMA hardware: {}. If TCP is meant, set "
      "EPCCL_TRANSPORT=tcp",
      reasonsOf(survey));
}

Devices openDevices() {
  const std::string wanted = settings::choice("EPCCL_TRANSPORT");
  if (wanted == "tcp") return tcp::openDevices();

  std::string why = settings::describe("EPCCL_IB_DISABLE");
  if (!settings::flag("EPCCL_IB_DISABLE")) {
    const verbs::Survey survey = verbs::surveyPorts();
    if (!survey.usable.empty()) return verbs::openDevices(survey.usable);
    why = reasonsOf(survey);
  }
  if (wanted == "verbs") fail(ncclSystemError, "EPCCL_TRANSPORT=verbs, but no RDMA port is usable: {}", why);
  if (const std::string warning = unusedRdmaWarning(); !warning.empty()) logWarnOnce(warning);
  logInfo("using TCP, because no RDMA port is usable: {}", why);
  return tcp::openDevices();
}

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
