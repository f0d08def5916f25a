// Registered memory for epccl/_pool.py, and the allocator that hands it to a torch.cuda.MemPool.
#pragma once

#include "python/arguments.h"

namespace epccl::python {

void bindPool(nb::module_& module);

}  // namespace epccl::python
