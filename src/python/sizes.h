// The library's arithmetic on sizes, for Python. It needs no communicator, and takes a compiler's symbolic
// sizes as well as numbers, which the C API cannot.
#pragma once

#include <nanobind/nanobind.h>

#include <utility>

#include "protocol/formats.h"
#include "protocol/output_layout.h"
#include "protocol/tiling.h"
#include "protocol/workspace.h"

namespace epccl::python {

// An int or a torch.SymInt, not negative. It has no comparisons, which would tie a graph to one outcome.
struct Size {
  Size(int64_t number) : value(nanobind::int_(number)) {}
  Size(nanobind::object object) : value(std::move(object)) {}

  friend Size operator+(const Size& a, const Size& b) { return a.value + b.value; }
  friend Size operator-(const Size& a, const Size& b) { return a.value - b.value; }
  friend Size operator*(const Size& a, const Size& b) { return a.value * b.value; }
  friend Size operator/(const Size& a, const Size& b) { return a.value.floor_div(b.value); }
  friend Size min(const Size& a, const Size& b) {
    if (a.isNumber() && b.isNumber()) return b.value < a.value ? b : a;
    return nanobind::module_::import_("torch").attr("sym_min")(a.value, b.value);
  }

  bool isNumber() const { return nanobind::isinstance<nanobind::int_>(value); }

  nanobind::object value;
};

inline void bindSizes(nanobind::module_& module) {
  using nanobind::object;
  module.attr("BANKS") = kBanks;
  module.attr("MAX_TILE_BYTES") = kMaxTileBytes;
  module.attr("MAX_MAILBOX_DEPTH") = kMaxMailboxDepth;
  nanobind::list groupSizes;
  for (int quantize = epcclQuantizeNone; quantize <= epcclQuantizeNvfp4; ++quantize)
    groupSizes.append(quantFormat(static_cast<epcclQuantize_t>(quantize)).groupElements);
  module.attr("GROUP_SIZES") = groupSizes;
  module.def("staged_row_bytes", &stagedRowBound);
  module.def("worst_capacity", [](int layout, const object& pairs, const object& topk,
                                  const object& localExperts, const object& alignment) {
    return worstCapacityOf<Size>(static_cast<epcclLayout_t>(layout), pairs, topk, localExperts, alignment)
        .value;
  });
  module.def("scale_count", [](int quantize, int scaleFormat, const object& hidden) {
    const QuantFormat format =
        quantFormat(static_cast<epcclQuantize_t>(quantize), static_cast<epcclScaleFormat_t>(scaleFormat));
    return format.scaleCount<Size>(hidden).value;
  });
}

}  // namespace epccl::python
