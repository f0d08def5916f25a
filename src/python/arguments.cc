#include "python/arguments.h"

#include <algorithm>

namespace epccl::python {
namespace {

nb::handle fromTorch(const char* name) { return nb::getattr(nb::module_::import_("torch"), name).release(); }

// What cannot answer these, such as a tensor without storage, is unfit.
nb::object answer(PyObject* result) {
  if (result == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
    PyErr_Clear();
    throw Unfit{};
  }
  return nb::steal(result);
}
nb::object attribute(nb::handle object, nb::handle name) {
  return answer(PyObject_GetAttr(object.ptr(), name.ptr()));
}
nb::object ask(nb::handle object, nb::handle method) {
  return answer(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}
bool isTrue(nb::handle value) { return value.ptr() == Py_True; }

bool isPlain(nb::handle object) {
  static const nb::handle kTensor = fromTorch("Tensor");
  static const nb::handle kParameter = nb::getattr(fromTorch("nn"), "Parameter").release();
  return object.type().is(kTensor) || object.type().is(kParameter);
}

// A tensor whose storage has been freed gives its offset for an address, so only a low one needs a closer
// look.
bool hasMemory(const Tensor& tensor) {
  constexpr uintptr_t kLargestOffset = uintptr_t{1} << 40;
  static const nb::handle kStorage = intern("untyped_storage");
  return reinterpret_cast<uintptr_t>(tensor.data) > kLargestOffset || tensor.shape.product() == 0 ||
         addressOf(ask(tensor.object, kStorage)) != nullptr;
}

}  // namespace

const Dtypes& dtypes() {
  static const Dtypes kAll{fromTorch("bfloat16"),      fromTorch("float16"),        fromTorch("float32"),
                           fromTorch("int32"),         fromTorch("int64"),          fromTorch("uint8"),
                           fromTorch("float8_e4m3fn"), fromTorch("float8_e8m0fnu"), fromTorch("bool")};
  return kAll;
}

Dims Dims::of(nb::handle tuple) {
  Dims dims;
  dims.count_ = PyTuple_GET_SIZE(tuple.ptr());
  require(dims.count_ <= kMost);
  for (size_t i = 0; i < dims.count_; ++i)
    dims[i] = readCount(PyTuple_GET_ITEM(tuple.ptr(), i), 0, INT64_MAX);
  return dims;
}

int64_t Dims::product() const {
  int64_t product = 1;
  for (size_t i = 0; i < count_; ++i) product *= values_[i];
  return product;
}

Dims Dims::append(int64_t value) const {
  Dims longer = *this;
  longer.values_.at(longer.count_++) = value;
  return longer;
}

Dims Dims::prepend(int64_t value) const {
  Dims longer{value};
  for (size_t i = 0; i < count_; ++i) longer = longer.append(values_[i]);
  return longer;
}

Dims Dims::denseStrides() const {
  Dims strides = *this;
  int64_t stride = 1;
  for (size_t i = count_; i-- > 0;) {
    strides[i] = stride;
    stride *= std::max<int64_t>(values_[i], 1);
  }
  return strides;
}

bool Dims::matches(const Dims& pattern) const {
  if (count_ != pattern.count_) return false;
  for (size_t i = 0; i < count_; ++i) {
    if (pattern[i] != kAny && pattern[i] != values_[i]) return false;
  }
  return true;
}

nb::object Dims::tuple() const {
  nb::object tuple = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(count_)));
  if (!tuple) throw nb::python_error();
  for (size_t i = 0; i < count_; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(values_[i]).release().ptr());
  return tuple;
}

ncclDataType_t Tensor::type() const {
  const Dtypes& known = dtypes();
  if (dtype.is(known.bfloat16)) return ncclBfloat16;
  if (dtype.is(known.float16)) return ncclFloat16;
  if (dtype.is(known.float32)) return ncclFloat32;
  if (dtype.is(known.int32)) return ncclInt32;
  return dtype.is(known.int64) ? ncclInt64 : ncclUint8;
}

int Tensor::elementBytes() const {
  static const nb::handle kItemsize = intern("itemsize");
  return nb::cast<int>(attribute(dtype, kItemsize));
}

Dims Tensor::strides() const {
  static const nb::handle kStride = intern("stride");
  return Dims::of(ask(object, kStride));
}

void* addressOf(nb::handle tensor) {
  static const nb::handle kDataPtr = intern("data_ptr");
  return PyLong_AsVoidPtr(ask(tensor, kDataPtr).ptr());
}

Tensor TensorReader::strided(nb::handle object, const Dims& shape, nb::handle dtype) const {
  static const nb::handle kShape = intern("shape");
  static const nb::handle kDtype = intern("dtype");
  static const nb::handle kDevice = intern("device");
  static const nb::handle kRequiresGrad = intern("requires_grad");
  static const nb::handle kIsNeg = intern("is_neg");
  static const nb::handle kIsConj = intern("is_conj");
  static const nb::handle kIsQuantized = intern("is_quantized");
  if (object.is_none()) return {};
  require(isPlain(object) && attribute(object, kDevice).equal(device_));
  // PyTorch never frees a dtype.
  const Tensor tensor{object, attribute(object, kDtype), Dims::of(attribute(object, kShape)),
                      addressOf(object)};
  require(tensor.shape.matches(shape) && (!dtype || tensor.dtype.is(dtype)));
  require(hasMemory(tensor));
  require(!isTrue(ask(object, kIsNeg)));
  if (tensor.type() == ncclUint8)
    require(!isTrue(ask(object, kIsConj)) && !isTrue(attribute(object, kIsQuantized)));
  require(!refuseGrad_ || !isTrue(attribute(object, kRequiresGrad)));
  return tensor;
}

Tensor TensorReader::dense(nb::handle object, const Dims& shape, nb::handle dtype) const {
  static const nb::handle kIsContiguous = intern("is_contiguous");
  const Tensor tensor = strided(object, shape, dtype);
  require(!tensor || isTrue(ask(object, kIsContiguous)));
  return tensor;
}

Tensor readIds(const TensorReader& read, nb::handle object) {
  const Tensor ids = read.dense(object, {Dims::kAny, Dims::kAny});
  require(ids && (ids.type() == ncclInt64 || ids.type() == ncclInt32));
  require(ids.shape[1] >= 1 && ids.shape[1] <= EPCCL_MAX_TOPK);
  return ids;
}

int64_t readCount(nb::handle value, int64_t least, int64_t most) {
  require(PyLong_Check(value.ptr()));
  int overflow = 0;
  const int64_t count = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  require(overflow == 0 && count >= least && count <= most);
  return count;
}

bool readFlag(nb::handle value) {
  require(PyBool_Check(value.ptr()));
  return isTrue(value);
}

int readChoice(nb::handle value, std::span<const std::string_view> names) {
  require(PyUnicode_Check(value.ptr()));
  const auto found = std::ranges::find_if(names, [&](std::string_view name) {
    return PyUnicode_CompareWithASCIIString(value.ptr(), name.data()) == 0;
  });
  require(found != names.end());
  return static_cast<int>(found - names.begin());
}

epcclQuantize_t readQuantize(nb::handle nameOrNone) {
  constexpr std::string_view kNames[] = {"fp8_per_128", "fp8_per_token", "mxfp8",
                                         "nvfp4"};  // in the enum's order
  return static_cast<epcclQuantize_t>(nameOrNone.is_none() ? 0 : 1 + readChoice(nameOrNone, kNames));
}

Counters::Counters(const TensorReader& read, nb::handle given, int ranks, int localExperts) {
  if (given.is_none()) return;
  require(nb::hasattr(given, "expert_load"));
  Items items(given);
  expertLoad = read.dense(items.next(), {localExperts}, dtypes().int64);
  waitNanoseconds = read.dense(items.next(), {ranks}, dtypes().int64);
  incomplete = read.dense(items.next(), {}, dtypes().int32);
}

}  // namespace epccl::python
