// The CPU engine: the GPU engine's protocol on shared host memory. Calls return when they are done, so
// each rank needs a thread of its own.
#pragma once

#include <memory>

#include "engine/engine.h"

namespace epccl {

std::unique_ptr<Engine> makeCpuEngine();

}  // namespace epccl
