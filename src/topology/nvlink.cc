#include "topology/nvlink.h"

#include "base/shared_library.h"

namespace epccl::topology {
namespace {

// NVML's ABI, since the toolkit's header for it is optional. Its functions return 0 for success.
using NvmlDevice = struct NvmlDeviceData*;
struct FabricInfo {
  unsigned version = sizeof(FabricInfo) | 2U << 24;
  std::array<uint8_t, 16> cluster{};
  int status = 0;
  unsigned clique = 0;
  unsigned char state = 0;
  unsigned health = 0;
};
constexpr unsigned char kFabricCompleted = 3;
constexpr int kNvlinkCapability = 2;
constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;

// Null if NVML or that function is missing.
template <class Function>
Function* nvml(const char* name) {
  static const std::optional<SharedLibrary> library = [] {
    std::optional<SharedLibrary> loaded = SharedLibrary::load("libnvidia-ml.so.1");
    int (*init)() = nullptr;
    if (loaded) loaded->bindOptional(init, "nvmlInit_v2");
    return init != nullptr && init() == 0 ? loaded : std::nullopt;
  }();
  Function* function = nullptr;
  if (library) library->bindOptional(function, name);
  return function;
}

template <class... Args>
bool askNvml(const char* name, Args... args) {
  auto* const function = nvml<int(Args...)>(name);
  return function != nullptr && function(args...) == 0;
}

NvmlDevice nvmlDeviceOf(const std::string& gpu) {
  NvmlDevice device = nullptr;
  return askNvml("nvmlDeviceGetHandleByPciBusId_v2", gpu.c_str(), &device) ? device : nullptr;
}

}  // namespace

Clique cliqueOf(const std::string& gpu) {
  NvmlDevice device = nvmlDeviceOf(gpu);
  FabricInfo info;
  if (device == nullptr || !askNvml("nvmlDeviceGetGpuFabricInfoV", device, &info)) return {};
  if (info.state != kFabricCompleted || info.status != 0 || info.cluster == Clique{}.cluster) return {};
  return {info.cluster, info.clique};
}

std::optional<bool> areJoinedByNvlink(const std::string& gpu, const std::string& other) {
  NvmlDevice first = nvmlDeviceOf(gpu);
  NvmlDevice second = nvmlDeviceOf(other);
  int status = 0;
  if (first == nullptr || second == nullptr ||
      !askNvml("nvmlDeviceGetP2PStatus", first, second, kNvlinkCapability, &status)) {
    return std::nullopt;
  }
  return status == 0;
}

std::optional<int> nvlinkRateOf(const std::string& gpu) {
  constexpr unsigned kMostLinks = 36;
  constexpr int kBlackwell = 10;
  NvmlDevice device = nvmlDeviceOf(gpu);
  int major = 0;
  int minor = 0;
  if (device == nullptr || !askNvml("nvmlDeviceGetCudaComputeCapability", device, &major, &minor))
    return std::nullopt;
  auto* const stateOf = nvml<int(NvmlDevice, unsigned, int*)>("nvmlDeviceGetNvLinkState");
  if (stateOf == nullptr) return std::nullopt;
  int rate = 0;
  for (unsigned link = 0; link < kMostLinks; ++link) {
    int isActive = 0;
    const int result = stateOf(device, link, &isActive);
    if (result == kInvalidArgument || result == kNotSupported) continue;  // it has no such link
    if (result != 0) return std::nullopt;
    if (isActive != 0) rate += major >= kBlackwell ? 50 : 25;
  }
  return rate;
}

}  // namespace epccl::topology
