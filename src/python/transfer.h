// One call's stream and tensors. What this asks of CUDA is in epccl/_streams.py.
#pragma once

#include "python/arguments.h"

namespace epccl::python {

// Allocating is work on the current stream: in deterministic mode it launches a fill, and in any mode the
// block may still be in use by kernels queued there. So every tensor that a call touches comes from its
// Transfer or is handed to it, and every launch takes its stream from begin().
class Transfer {
 public:
  // `side` is the torch.cuda.Stream of an asynchronous call, or None.
  Transfer(nb::handle device, nb::handle side);

  [[nodiscard]] cudaStream_t home() const {
    return home_;
  }  // the current stream, which allocations belong to
  [[nodiscard]] bool isCapturing() const { return capturing_; }
  [[nodiscard]] const nb::list& tensors() const { return tensors_; }

  Tensor empty(const Dims& shape, nb::handle dtype);
  Tensor emptyIn(nb::handle pool, const Dims& shape, nb::handle dtype);  // None without a pool or room in it
  Tensor emptyColumnMajor(const Dims& shape, int64_t pitch, nb::handle dtype);
  static void fill(const Tensor& tensor, int value);

  template <class... Tensors>
  void keep(const Tensors&... tensors) {
    ((tensors ? tensors_.append(tensors.object) : void()), ...);
  }
  // Keeps a tensor of an earlier transfer, which the caller cannot see and so cannot record.
  void borrow(nb::handle tensor, cudaStream_t itsHome);

  // Ends a phase of allocation, and gives the stream to launch on.
  cudaStream_t begin();

 private:
  nb::handle side_;
  nb::object allocate_;
  nb::list tensors_;
  cudaStream_t home_ = nullptr;
  bool capturing_ = false;
};

Dims columnMajorStrides(const Dims& shape, int64_t pitch);

}  // namespace epccl::python
