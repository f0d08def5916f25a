#include "python/transfer.h"

namespace epccl::python {
namespace {

nb::handle streams() {
  static const nb::handle kModule = nb::module_::import_("epccl._streams").release();
  return kModule;
}

cudaStream_t toStream(nb::handle number) { return static_cast<cudaStream_t>(PyLong_AsVoidPtr(number.ptr())); }

}  // namespace

Transfer::Transfer(nb::handle device, nb::handle side) : side_(side) {
  static const nb::handle kCurrent = intern("current");
  static const nb::handle kIsStreamOf = intern("is_stream_of");
  require(side.is_none() || readFlag(streams().attr(kIsStreamOf)(side, device)));
  const nb::object current = streams().attr(kCurrent)(device);
  Items items(current);
  home_ = toStream(items.next());
  capturing_ = readFlag(items.next());
  allocate_ = nb::borrow(items.next());
}

Tensor Transfer::empty(const Dims& shape, nb::handle dtype) {
  const nb::object tensor = allocate_(shape.tuple(), shape.denseStrides().tuple(), dtype);
  tensors_.append(tensor);
  return {tensor, dtype, shape, addressOf(tensor)};
}

Tensor Transfer::emptyIn(nb::handle pool, const Dims& shape, nb::handle dtype) {
  if (pool.is_none()) return {};
  const nb::object tensor = pool.attr("empty")(shape.tuple(), dtype);
  if (tensor.is_none()) return {};
  tensors_.append(tensor);
  return {tensor, dtype, shape, addressOf(tensor)};
}

Dims columnMajorStrides(const Dims& shape, int64_t pitch) {
  const int64_t column = std::max<int64_t>(pitch, 1);
  return shape.size() == 2 ? Dims{1, column} : Dims{std::max<int64_t>(shape.back(), 1) * column, 1, column};
}

Tensor Transfer::emptyColumnMajor(const Dims& shape, int64_t pitch, nb::handle dtype) {
  const size_t rows = shape.size() - 2;
  Dims padded = shape;
  padded[rows] = pitch;
  nb::object tensor = allocate_(padded.tuple(), columnMajorStrides(shape, pitch).tuple(), dtype);
  if (pitch != shape[rows]) tensor = tensor.attr("narrow")(rows, 0, shape[rows]);
  tensors_.append(tensor);
  return {tensor, dtype, shape, addressOf(tensor)};
}

void Transfer::fill(const Tensor& tensor, int value) { streams().attr("fill")(tensor.object, value); }

void Transfer::borrow(nb::handle tensor, cudaStream_t itsHome) {
  tensors_.append(tensor);
  if (itsHome != home_) streams().attr("record_current")(tensor);
}

cudaStream_t Transfer::begin() {
  return side_.is_none() ? home_ : toStream(streams().attr("hand_over")(side_, tensors_));
}

}  // namespace epccl::python
