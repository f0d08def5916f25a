// Page-aligned, zeroed host memory.
#pragma once

#include <memory>

#include "engine/engine.h"

namespace epccl::cpu {

std::unique_ptr<Memory> allocatePrivate(size_t bytes);
// Every page is reserved here, so that a shortage is an error now and not a bus error later.
std::unique_ptr<Memory> allocateShared(size_t bytes);
std::unique_ptr<Memory> mapShared(int descriptor, size_t bytes);

}  // namespace epccl::cpu
