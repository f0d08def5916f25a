// The GPU engine. Its methods work whichever GPU is current, and leave that one current.
#pragma once

#include <memory>

#include "engine/engine.h"

namespace epccl {

// False also where there is no driver, or one too old for this build.
bool hasCudaDevice();

// `device` is a CUDA ordinal, or -1 for the current one.
std::unique_ptr<Engine> makeGpuEngine(int device);

}  // namespace epccl
