// Reads a call's arguments, without PyTorch's headers. Whatever the library cannot take as it is throws
// Unfit. The call then returns None, and epccl/_checks.py resolves the argument or says what is wrong with
// it.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "epccl.h"

namespace epccl::python {

namespace nb = nanobind;

struct Unfit {};

inline void require(bool condition) {
  if (!condition) throw Unfit{};
}

struct Dtypes {
  nb::handle bfloat16, float16, float32, int32, int64, uint8, float8, exponent, boolean;
};
const Dtypes& dtypes();

// The sizes or strides of a tensor.
class Dims {
 public:
  static constexpr int64_t kAny = -1;
  static constexpr size_t kMost = 3;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) {
    for (const int64_t value : values) values_[count_++] = value;
  }
  static Dims of(nb::handle tuple);

  [[nodiscard]] size_t size() const { return count_; }
  int64_t operator[](size_t index) const { return values_[index]; }
  int64_t& operator[](size_t index) { return values_[index]; }
  [[nodiscard]] int64_t back() const { return values_[count_ - 1]; }
  [[nodiscard]] int64_t product() const;
  [[nodiscard]] Dims append(int64_t value) const;
  [[nodiscard]] Dims prepend(int64_t value) const;
  [[nodiscard]] Dims denseStrides() const;
  [[nodiscard]] bool matches(const Dims& pattern) const;
  [[nodiscard]] nb::object tuple() const;

 private:
  std::array<int64_t, kMost> values_{};
  size_t count_ = 0;
};

// A plain tensor whose memory holds its values, or None. It does not keep the tensor alive.
struct Tensor {
  nb::handle object;
  nb::handle dtype;
  Dims shape;
  void* data = nullptr;

  explicit operator bool() const { return object.is_valid(); }
  [[nodiscard]] ncclDataType_t type() const;  // ncclUint8 for one that the library does not know
  [[nodiscard]] int elementBytes() const;
  [[nodiscard]] Dims strides() const;
  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
};

void* addressOf(nb::handle tensor);

class TensorReader {
 public:
  // With `refuseGrad`, a tensor that requires a gradient is unfit.
  TensorReader(nb::handle device, bool refuseGrad) : device_(device), refuseGrad_(refuseGrad) {}

  // These take None too. Without a `dtype`, any will do.
  [[nodiscard]] Tensor strided(nb::handle object, const Dims& shape, nb::handle dtype = {}) const;
  [[nodiscard]] Tensor dense(nb::handle object, const Dims& shape, nb::handle dtype = {}) const;

 private:
  nb::handle device_;
  bool refuseGrad_;
};

// [T, K].
Tensor readIds(const TensorReader& read, nb::handle object);

// The items of a tuple, in order.
class Items {
 public:
  explicit Items(nb::handle tuple) : tuple_(tuple) { require(PyTuple_Check(tuple.ptr())); }
  nb::handle next() {
    require(index_ < PyTuple_GET_SIZE(tuple_.ptr()));
    return PyTuple_GET_ITEM(tuple_.ptr(), index_++);
  }

 private:
  nb::handle tuple_;
  Py_ssize_t index_ = 0;
};

int64_t readCount(nb::handle value, int64_t least = 0, int64_t most = INT32_MAX);
bool readFlag(nb::handle value);
int readChoice(nb::handle value, std::span<const std::string_view> names);
epcclQuantize_t readQuantize(nb::handle nameOrNone);

// An epccl.Counters, or None.
struct Counters {
  Counters(const TensorReader& read, nb::handle given, int ranks, int localExperts);

  Tensor expertLoad;
  Tensor waitNanoseconds;
  Tensor incomplete;
};

// For a name that is looked up on every call.
inline nb::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

}  // namespace epccl::python
