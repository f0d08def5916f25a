// The one place that knows both engines.
#pragma once

#include <memory>

#include "engine/engine.h"

namespace epccl::comm {

// Turns epcclDeviceAuto into one of the others, for which it starts CUDA.
epcclDevice_t settleDevice(epcclDevice_t device);

// `cudaDevice` -1 is the current GPU.
std::unique_ptr<Engine> makeEngine(epcclDevice_t device, int cudaDevice);

}  // namespace epccl::comm
