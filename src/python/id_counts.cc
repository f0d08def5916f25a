#include "python/calls.h"

namespace epccl::python {

nb::object countIds(Comm& comm, nb::handle idsObject, nb::handle expertsObject) {
  const Tensor ids = readIds(TensorReader(comm.device(), false), idsObject);
  const auto experts = static_cast<int>(readCount(expertsObject, 1, EPCCL_MAX_EXPERTS));
  const int ranks = comm.info().nranks;
  Transfer transfer(comm.device(), nb::none());
  const Tensor slots = transfer.empty({experts}, dtypes().int32);
  const Tensor tokens = transfer.empty({ranks}, dtypes().int32);
  const Tensor inRank = transfer.empty({ids.shape[0], ranks}, dtypes().boolean);
  epcclComm_t handle = comm.get();
  cudaStream_t stream = transfer.begin();
  comm.run([&] {
    return epcclCountIds(ids.data, ids.type(), ids.shape[0], static_cast<int>(ids.shape[1]), experts,
                         slots.as<int32_t>(), tokens.as<int32_t>(), inRank.as<uint8_t>(), handle, stream);
  });
  return nb::make_tuple(slots.object, tokens.object, inRank.object);
}

}  // namespace epccl::python
