#include "info/gpus.h"

#include <cuda.h>

#include <array>

#include "base/error.h"
#include "base/shared_library.h"
#include "base/text.h"

// Calls a driver function by name. None of those used here has versioned twins.
#define CALL_DRIVER(function, ...) call<decltype(function)>(*driver, #function, __VA_ARGS__)

namespace epccl::info {
namespace {

// As the engine, which takes the driver's word only on x86-64.
#ifdef __x86_64__
constexpr bool kAlwaysFlushes = false;
#else
constexpr bool kAlwaysFlushes = true;
#endif

template <typename Function, typename... Args>
CUresult call(const SharedLibrary& driver, const char* name, Args... args) {
  Function* function = nullptr;
  driver.bind(function, name);
  return function(args...);
}

}  // namespace

std::vector<Gpu> findGpus() {
  std::string why;
  const std::optional<SharedLibrary> driver = SharedLibrary::load("libcuda.so.1", &why);
  if (!driver) fail(ncclSystemError, "{}", why);
  const auto check = [&](CUresult result) {
    if (result == CUDA_SUCCESS) return;
    const char* text = nullptr;
    CALL_DRIVER(cuGetErrorString, result, &text);
    fail(ncclUnhandledCudaError, "the CUDA driver says: {}", text != nullptr ? text : "unknown error");
  };

  int count = 0;
  check(CALL_DRIVER(cuInit, 0U));
  check(CALL_DRIVER(cuDeviceGetCount, &count));
  std::vector<Gpu> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    constexpr int kTextBytes = 256;
    CUdevice device = 0;
    std::array<char, kTextBytes> name{};
    std::array<char, kTextBytes> busId{};
    check(CALL_DRIVER(cuDeviceGet, &device, ordinal));
    check(CALL_DRIVER(cuDeviceGetName, name.data(), kTextBytes, device));
    check(CALL_DRIVER(cuDeviceGetPCIBusId, busId.data(), kTextBytes, device));
    // A driver too old to know an attribute lacks the feature.
    const auto attribute = [&](CUdevice_attribute which) {
      int value = 0;
      return CALL_DRIVER(cuDeviceGetAttribute, &value, which, device) == CUDA_SUCCESS ? value : 0;
    };
    gpus.push_back({name.data(), lowerCase(busId.data()),
                    attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
                    attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
                    kAlwaysFlushes || attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
                                          CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER});
    for (int other = 0; other < count; ++other) {
      CUdevice peer = 0;
      int reaches = 1;
      check(CALL_DRIVER(cuDeviceGet, &peer, other));
      if (other != ordinal) check(CALL_DRIVER(cuDeviceCanAccessPeer, &reaches, device, peer));
      if (reaches == 0) gpus.back().outOfReach.push_back(other);
    }
  }
  return gpus;
}

}  // namespace epccl::info
