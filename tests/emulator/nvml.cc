// NVML for the emulated GPUs. Within a machine, NVLink joins GPUs 0 and 1, 2 and 3, and so on.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr int kNotSupported = 3;
constexpr int kNotFound = 6;
constexpr int kVersionMismatch = 25;

struct FabricInfo {
  unsigned version;
  unsigned char clusterUuid[16];
  int status;
  unsigned cliqueId;
  unsigned char state;
  unsigned healthMask;
};

}  // namespace

// A handle is the GPU's number plus one.
extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* busId, uintptr_t* device) {
  unsigned bus = 0;
  if (std::sscanf(busId, "e000:%x", &bus) != 1) return kNotFound;
  *device = bus + 1;
  return 0;
}

int nvmlDeviceGetP2PStatus(uintptr_t first, uintptr_t second, int /*capability*/, int* status) {
  *status = (first - 1) / 2 == (second - 1) / 2 ? 0 : kNotSupported;
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t /*device*/, int* major, int* minor) {
  *major = 9;
  *minor = 0;
  return 0;
}

// Eight links, as an H800 has.
int nvmlDeviceGetNvLinkState(uintptr_t /*device*/, unsigned link, int* isActive) {
  if (const char* const error = std::getenv("EPCCL_TEST_EMULATED_LINK_ERROR")) return std::atoi(error);
  *isActive = link < 8 ? 1 : 0;
  return link < 18 ? 0 : kNotSupported;
}

int nvmlDeviceGetGpuFabricInfoV(uintptr_t device, FabricInfo* info) {
  if (info->version != 0x02000024) return kVersionMismatch;
  const char* const size = std::getenv("EPCCL_TEST_EMULATED_CLIQUE");
  info->state = 3;  // completed, as also on a machine whose switches reach no other
  std::memset(info->clusterUuid, size != nullptr ? 1 : 0, sizeof info->clusterUuid);
  info->cliqueId = size != nullptr ? (device - 1) / std::atoi(size) : 0;
  return 0;
}
}
