// A plan in PyTorch's memory, with the sizes that its calls must have.
#pragma once

#include "python/comm.h"
#include "python/transfer.h"

namespace epccl::python {

struct Sizes {
  epcclShape_t shape = EPCCL_SHAPE_INITIALIZER;
  int64_t tokens = 0;
  int64_t pairs = 0;  // (token, rank) pairs that can arrive
  int64_t capacity = 0;
  bool fixed = false;  // by a bound on every rank's tokens, and not by this batch
  nb::handle idType;

  [[nodiscard]] Dims rowShape() const {
    return shape.layout == epcclMasked ? Dims{shape.localExperts, capacity} : Dims{capacity};
  }
  [[nodiscard]] Dims slotShape() const {
    return shape.layout == epcclRankMajor ? Dims{capacity, shape.topk} : rowShape();
  }
};

class Routing {
 public:
  Routing(nb::handle comm, const Sizes& sizes, Transfer& transfer);
  Routing(Routing&&) = default;
  ~Routing();

  [[nodiscard]] Comm& comm() const { return *comm_; }
  [[nodiscard]] const Sizes& sizes() const { return sizes_; }
  [[nodiscard]] epcclPlan_t handle() const { return plan_.handle.get(); }

  // Runs a dispatch or a combine. A whole call ends by throwing what earlier ones have found.
  template <class In, class Out>
  void launch(ncclResult_t (*call)(epcclPlan_t, const In*, const Out*, cudaStream_t), const In& in,
              const Out& out, Transfer& transfer) {
    transfer.borrow(plan_.memory, plan_.home);
    reusable_ &= !transfer.isCapturing();
    cudaStream_t stream = transfer.begin();
    const bool split = (in.flags & EPCCL_SPLIT) != 0;
    try {
      comm_->run([&] { return call(handle(), &in, &out, stream); });
    } catch (const DataError&) {
      // The CPU engine reports a bad id with the call half done, and nobody will complete it.
      if (split) finishQuietly(stream);
      throw;
    }
    if (!split) return comm_->checkAsync();
    splitStream_ = stream;
    comm_->holdTensors(handle(), transfer.tensors());
  }
  void complete();

  // The plan's memory, and the offset in it of each received slot's row, or of each sent slot's route.
  nb::tuple slotRows();
  nb::tuple routes();

 private:
  void finishQuietly(cudaStream_t stream);
  nb::tuple expose(const void* array);

  nb::object owner_;
  Comm* comm_;
  Sizes sizes_;
  bool reusable_;  // unless a graph or one of PyTorch's operations may still use its memory
  PlanInTensor plan_;
  cudaStream_t splitStream_ = nullptr;
};

}  // namespace epccl::python
