#pragma once

#include <span>
#include <vector>

#include "net/interface/device.h"

namespace epccl::net {

using Devices = std::vector<std::shared_ptr<Device>>;

constexpr const char* kSysfs = "/sys";

// The devices that the settings allow, all of one transport: the NICs of EFA or Slingshot, else RDMA ports if
// any is usable, else IP interfaces. Never empty.
Devices openDevices();
Devices openDevicesOf(const std::string& sysfs);  // Which says whether there is EFA or Slingshot.

// Whether openDevices() tries libfabric. This does not load it.
bool wantsLibfabric(const std::string& sysfs = kSysfs);

std::vector<DeviceInfo> infosOf(const Devices& devices);

// The indices of those of the link layer with the most bandwidth, unless they have less than half the speed
// of the fastest. The fastest first.
std::vector<size_t> worthUsing(std::span<const DeviceInfo> devices);

// The warning that openDevices() gives, once, where it takes TCP although the machine has RDMA hardware and
// no setting asks for that. Otherwise empty.
std::string unusedRdmaWarning(const std::string& sysfs = kSysfs);

}  // namespace epccl::net
