#include "python/replicas.h"

#include <vector>

#include "python/comm.h"
#include "python/transfer.h"

namespace epccl::python {
namespace {

template <class T = void>
T* addressIn(nb::handle number) {
  return reinterpret_cast<T*>(nb::cast<uintptr_t>(number));
}

// Runs `call(replicas, comm, stream)` on the current stream. `tables` has the struct's fields in order.
template <class Call>
void runWithReplicas(Comm& comm, const nb::tuple& tables, const Call& call) {
  const epcclReplicas_t replicas{sizeof replicas,
                                 nb::cast<int>(tables[0]),
                                 nb::cast<int>(tables[1]),
                                 nb::cast<int>(tables[2]),
                                 nb::cast<int>(tables[3]),
                                 addressIn<int32_t>(tables[4]),
                                 addressIn<int32_t>(tables[5]),
                                 addressIn<int32_t>(tables[6])};
  epcclComm_t handle = comm.get();
  cudaStream_t stream = Transfer(comm.device(), nb::none()).begin();
  comm.run([&] { return call(&replicas, handle, stream); });
}

void placeSlots(Comm& comm, const nb::tuple& tables, bool plans, int64_t tokens, int topk, bool wide,
                nb::handle ids, nb::handle places, nb::handle load) {
  const epcclSlots_t slots{sizeof slots,
                           tokens,
                           nullptr,
                           addressIn(ids),
                           wide ? ncclInt64 : ncclInt32,
                           topk,
                           addressIn(places),
                           addressIn<int64_t>(load)};
  runWithReplicas(comm, tables,
                  [&](const epcclReplicas_t* replicas, epcclComm_t handle, cudaStream_t stream) {
                    return (plans ? epcclBalance : epcclReroute)(replicas, &slots, handle, stream);
                  });
}

void rebalanceLoad(Comm& comm, const nb::tuple& tables, uintptr_t load) {
  runWithReplicas(comm, tables,
                  [&](const epcclReplicas_t* replicas, epcclComm_t handle, cudaStream_t stream) {
                    return epcclRebalance(replicas, reinterpret_cast<const int64_t*>(load), handle, stream);
                  });
}

// Each of `pairs` has the addresses of both tensors, an expert's elements and their ncclDataType_t.
void transferTensors(Comm& comm, const nb::tuple& tables, bool adds, uintptr_t held, const nb::list& pairs) {
  std::vector<epcclExpertTensor_t> tensors;
  for (const nb::handle pair : pairs) {
    tensors.push_back({addressIn(pair[0]), addressIn(pair[1]), nb::cast<int64_t>(pair[2]),
                       static_cast<ncclDataType_t>(nb::cast<int>(pair[3]))});
  }
  const auto count = static_cast<int>(tensors.size());
  runWithReplicas(comm, tables,
                  [&](const epcclReplicas_t* replicas, epcclComm_t handle, cudaStream_t stream) {
                    return adds ? epcclAddFromReplicas(replicas, tensors.data(), count, handle, stream)
                                : epcclCopyToReplicas(replicas, reinterpret_cast<const int32_t*>(held),
                                                      tensors.data(), count, handle, stream);
                  });
}

}  // namespace

void bindReplicas(nb::module_& module) {
  module.def("place_slots", placeSlots);
  module.def("rebalance", rebalanceLoad);
  module.def("transfer", transferTensors);
  module.attr("TRANSFER_TYPES") =
      nb::make_tuple(int{ncclUint8}, int{ncclBfloat16}, int{ncclFloat16}, int{ncclFloat32});
}

}  // namespace epccl::python
