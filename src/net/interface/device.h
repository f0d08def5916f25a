#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "base/socket.h"

// A transport offers devices, and a device makes the endpoints of rma_endpoint.h.
namespace epccl::net {

enum class Transport : uint8_t { kTcp = 1, kVerbs = 2, kOfi = 3 };
const char* nameOf(Transport transport);

struct DeviceInfo {
  Transport transport = Transport::kTcp;
  std::string name;     // Unique in this process.
  std::string pciPath;  // In sysfs, ending in the bus id; empty for a virtual device.
  uint64_t guid = 0;    // Of the whole card.
  int port = 0;         // Devices with the same GUID differ in it.
  bool isInfiniBand = false;
  int megabitsPerSecond = 0;
  bool gpuByPeerMemory = false;
  bool gpuByDmaBuf = false;
  // It reaches a GPU through a second PCIe function, as ConnectX-8 does beside a Grace CPU. `pciPath` is then
  // that function's, a DMA-BUF must be mapped over PCIe, and writes always need a flush.
  bool isDataDirect = false;
};

struct Memory {
  void* data = nullptr;
  size_t bytes = 0;
  bool onGpu = false;
  int dmaBuf = -1;  // A descriptor for the same memory, which the caller may close after registering.
  uint64_t dmaBufOffset = 0;
  int gpu = 0;  // Its CUDA ordinal, which libfabric asks for.
};

// Registered memory, good for every connection of the device that registered it.
struct Region {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  uint32_t localKey = 0;
  uint32_t remoteKey = 0;
  bool onGpu = false;
};

// What one end tells the other while they connect; each transport has its own layout.
using Details = std::array<std::byte, 640>;

class RmaEndpoint;
struct RmaConfig;

// An RDMA port, a NIC of libfabric's or an IP interface. It serves any number of threads, and its endpoints
// keep it alive.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device(DeviceInfo info, const SocketAddress& listenAddress)
      : info_(std::move(info)), listenAddress_(listenAddress) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  [[nodiscard]] const DeviceInfo& info() const { return info_; }
  [[nodiscard]] const SocketAddress& listenAddress() const { return listenAddress_; }

  virtual std::unique_ptr<RmaEndpoint> makeRmaEndpoint(const RmaConfig& config) = 0;

 private:
  DeviceInfo info_;
  SocketAddress listenAddress_;
};

}  // namespace epccl::net
