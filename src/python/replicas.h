// The calls that balance, for epccl/_replicas.py, which has checked their tensors.
#pragma once

#include "python/arguments.h"

namespace epccl::python {

void bindReplicas(nb::module_& module);

}  // namespace epccl::python
