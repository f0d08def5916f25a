// The collective calls. Each reads its arguments, allocates its outputs and launches, so that Python crosses
// into C++ once. epccl/_requests.py names the items of the tuples. Each throws Unfit before it has launched
// anything.
#pragma once

#include "python/routing.h"

namespace epccl::python {

// These two give the fields of a Dispatched, and `dispatch` also the Routing and the fields of its Plan.
nb::object dispatch(nb::handle comm, nb::handle routes, nb::handle payload, bool refuseGrad);
nb::object redispatch(Routing& routing, nb::handle payload, bool refuseGrad);

// The backward pass of a combine: the rows' gradient and, with `expertRows`, each slot's.
nb::object spreadGradient(Routing& routing, nb::handle payload, nb::handle expertRows);

nb::object combine(Routing& routing, nb::handle request, bool refuseGrad);

void barrier(nb::handle comm);

// Local.
nb::object countIds(Comm& comm, nb::handle ids, nb::handle experts);

}  // namespace epccl::python
