#include "comm/engines.h"

#include "cpu/engine.h"
#include "gpu/engine.h"

namespace epccl::comm {

epcclDevice_t settleDevice(epcclDevice_t device) {
  if (device != epcclDeviceAuto) return device;
  return hasCudaDevice() ? epcclDeviceCuda : epcclDeviceHost;
}

std::unique_ptr<Engine> makeEngine(epcclDevice_t device, int cudaDevice) {
  return device == epcclDeviceCuda ? makeGpuEngine(cudaDevice) : makeCpuEngine();
}

}  // namespace epccl::comm
