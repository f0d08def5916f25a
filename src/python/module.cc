// epccl._native: the C API as it is, with tensors for pointers and exceptions for results, and the library's
// arithmetic on sizes. It needs none of PyTorch's headers. epccl/_native.pyi gives the types.
#include <nanobind/nanobind.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "epccl.h"
#include "python/sizes.h"

namespace epccl::python {
namespace {

namespace nb = nanobind;

struct Error : std::runtime_error {
  using runtime_error::runtime_error;
};
struct ArgumentError : std::runtime_error {
  using runtime_error::runtime_error;
};
struct RemoteError : std::runtime_error {
  using runtime_error::runtime_error;
};

void check(ncclResult_t result) {
  switch (result) {
    case ncclSuccess: return;
    case ncclInvalidArgument: throw ArgumentError(epcclGetLastError(nullptr));
    case ncclRemoteError: throw RemoteError(epcclGetLastError(nullptr));
    default: throw Error(epcclGetLastError(nullptr));
  }
}

template <class Pointer>
Pointer toPointer(uintptr_t address) {
  return reinterpret_cast<Pointer>(address);
}

template <class Pointer>
Pointer addressOf(nb::handle tensor) {
  static const nb::handle kDataPtr = nb::str("data_ptr").release();
  return tensor.is_none() ? nullptr : toPointer<Pointer>(nb::cast<uintptr_t>(tensor.attr(kDataPtr)()));
}

// One of the API's structs, whose fields Python can set. It does not keep their tensors alive.
template <class Struct>
class Fields {
 public:
  Fields(nb::module_& module, const char* name, Struct initial) : type_(module, name) {
    type_.def("__init__", [initial](Struct* self) { new (self) Struct(initial); });
  }

  template <class T>
  Fields& add(const char* name, T Struct::*member) {
    return add(name, [member](Struct& self) -> T& { return self.*member; });
  }

  template <class Access>
  Fields& add(const char* name, Access field) {
    using T = std::remove_reference_t<std::invoke_result_t<Access, Struct&>>;
    using Number = std::conditional_t<std::is_enum_v<T>, int, T>;
    if constexpr (std::is_pointer_v<T>) {
      type_.def_prop_rw(
          name, [field](Struct& self) { return reinterpret_cast<uintptr_t>(field(self)); },
          [field](Struct& self, nb::handle tensor) { field(self) = addressOf<T>(tensor); },
          nb::for_setter(nb::arg("tensor").none()));
    } else {
      type_.def_prop_rw(
          name, [field](Struct& self) { return static_cast<Number>(field(self)); },
          [field](Struct& self, Number value) { field(self) = static_cast<T>(value); });
    }
    return *this;
  }

 private:
  nb::class_<Struct> type_;
};

void destroyWithoutGil(epcclComm_t comm) {
  const nb::gil_scoped_release unlocked;
  epcclCommDestroy(comm);  // which logs a failure
}

class Comm {
 public:
  Comm(int ranks, const nb::bytes& uniqueId, int rank, uintptr_t ncclComm, const epcclConfig_t& config) {
    epcclUniqueId id;
    if (uniqueId.size() != sizeof id) throw ArgumentError("the ranks did not share an epccl unique id");
    std::memcpy(&id, uniqueId.c_str(), sizeof id);
    epcclComm_t made = nullptr;
    {
      const nb::gil_scoped_release unlocked;
      check(epcclCommInitRank(&made, ranks, id, rank, toPointer<ncclComm_t>(ncclComm), &config));
    }
    handle_.reset(made, destroyWithoutGil);
    check(epcclCommGetInfo(made, &info_));
  }

  const epcclCommInfo_t& info() const { return info_; }
  bool destroyed() const { return !handle_; }
  void destroy() { handle_.reset(); }

  epcclComm_t get() const {
    if (!handle_) throw Error("the communicator has been destroyed");
    return handle_.get();
  }

  // Runs a call that may wait. Other threads go on meanwhile, so they take turns here, and one that destroys
  // the communicator leaves the work to whoever uses it last.
  template <class Call>
  void run(const Call& call) {
    epcclComm_t comm = get();
    const std::shared_ptr<epcclComm> inUse = handle_;
    const nb::gil_scoped_release unlocked;
    const std::lock_guard turn(calls_);
    const ncclResult_t result = call();
    if (result == ncclInvalidArgument && info_.device == epcclDeviceHost) {
      const ArgumentError error(epcclGetLastError(nullptr));
      ncclResult_t again = ncclSuccess;  // the CPU engine also keeps it as an asynchronous error
      epcclCommGetAsyncError(comm, &again);
      throw ArgumentError(error);
    }
    check(result);
  }

  void setMask(int rank, int masked, uintptr_t stream) {
    epcclComm_t comm = get();
    run([&] { return epcclCommSetMask(comm, rank, masked, toPointer<cudaStream_t>(stream)); });
  }

  void getMask(nb::handle tensor, uintptr_t stream) {
    epcclComm_t comm = get();
    auto* mask = addressOf<int32_t*>(tensor);
    run([&] { return epcclCommGetMask(comm, mask, toPointer<cudaStream_t>(stream)); });
  }

  void checkAsync() const {
    ncclResult_t found = ncclSuccess;
    check(epcclCommGetAsyncError(get(), &found));
    check(found);
  }

 private:
  std::shared_ptr<epcclComm> handle_;
  epcclCommInfo_t info_ = EPCCL_COMM_INFO_INITIALIZER;
  std::mutex calls_;
};

class Plan {
 public:
  Plan(Comm& comm, const epcclShape_t& shape, nb::handle memory, size_t bytes)
      : comm_(comm), localExperts_(shape.localExperts) {
    epcclPlan_t made = nullptr;
    check(epcclPlanCreateIn(&made, comm.get(), &shape, addressOf<void*>(memory), bytes));
    handle_.reset(made);
  }

  template <auto function, class In, class Out>
  void call(const In& in, const Out& out, uintptr_t stream) {
    comm_.run([&] { return function(handle_.get(), &in, &out, toPointer<cudaStream_t>(stream)); });
  }

  void complete(uintptr_t stream) {
    comm_.run([&] { return epcclComplete(handle_.get(), toPointer<cudaStream_t>(stream)); });
  }

  nb::tuple waitCounts() {
    int64_t demand = 0;
    int64_t pairs = 0;
    std::vector<int32_t> counts(localExperts_);
    comm_.run([&] { return epcclPlanWaitCounts(handle_.get(), &demand, &pairs, counts.data()); });
    nb::list list;
    for (const int32_t count : counts) list.append(count);
    return nb::make_tuple(demand, pairs, list);
  }

  uintptr_t slotRows() const {
    const int32_t* rows = nullptr;
    check(epcclPlanGetSlotRows(handle_.get(), &rows));
    return reinterpret_cast<uintptr_t>(rows);
  }

 private:
  struct Destroy {
    void operator()(epcclPlan_t plan) const { epcclPlanDestroy(plan); }
  };

  Comm& comm_;
  int localExperts_;
  std::unique_ptr<epcclPlan, Destroy> handle_;
};

void bindErrors(nb::module_& module) {
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<RemoteError> remote(module, "RemoteError", error);
  const nb::exception<ArgumentError> argument(module, "ArgumentError",
                                              nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  nb::setattr(error, "__module__", nb::str("epccl"));
  nb::setattr(remote, "__module__", nb::str("epccl"));
  nb::setattr(argument, "__module__", nb::str("epccl"));
}

void bindConstants(nb::module_& module) {
  const std::pair<const char*, int> constants[] = {
      {"VERSION_CODE", EPCCL_VERSION_CODE},
      {"MAX_TOPK", EPCCL_MAX_TOPK},
      {"MAX_EXPERTS", EPCCL_MAX_EXPERTS},
      {"MAX_EXPERT_PLACES", EPCCL_MAX_EXPERT_PLACES},
      {"DEVICE_CUDA", epcclDeviceCuda},
      {"DEVICE_HOST", epcclDeviceHost},
      {"RANK_MAJOR", epcclRankMajor},
      {"EXPERT_MAJOR", epcclExpertMajor},
      {"MASKED", epcclMasked},
      {"REUSE_ROUTING", EPCCL_REUSE_ROUTING},
      {"WEIGHTED", EPCCL_WEIGHTED},
      {"SCALE_ROWS", EPCCL_SCALE_ROWS},
      {"WEIGHT_GRADS", EPCCL_WEIGHT_GRADS},
      {"TOKEN_WEIGHTS", EPCCL_TOKEN_WEIGHTS},
      {"SPLIT", EPCCL_SPLIT},
      {"DROP_OVERFLOW", EPCCL_DROP_OVERFLOW},
      {"HOST_COUNTS", EPCCL_HOST_COUNTS},
      {"FP8_PER_128", epcclQuantizeFp8Per128},
      {"FP8_PER_TOKEN", epcclQuantizeFp8PerToken},
      {"SCALE_FLOAT32", epcclScaleFloat32},
      {"SCALE_POWER_OF_TWO", epcclScalePowerOfTwo},
      {"SCALE_PACKED_UE8M0", epcclScalePackedUe8m0},
      {"UINT8", ncclUint8},
      {"INT32", ncclInt32},
      {"INT64", ncclInt64},
      {"FLOAT16", ncclFloat16},
      {"BFLOAT16", ncclBfloat16},
      {"FLOAT32", ncclFloat32},
  };
  for (const auto& [name, value] : constants) module.attr(name) = value;
}

void bindDispatch(nb::module_& module) {
  using In = epcclDispatchIn_t;
  Fields<In>(module, "DispatchIn", EPCCL_DISPATCH_IN_INITIALIZER)
      .add("flags", &In::flags)
      .add("sms", &In::sms)
      .add("tokens", &In::tokens)
      .add("ids", &In::ids)
      .add("id_type", &In::idType)
      .add("placement", &In::placement)
      .add("weights", &In::weights)
      .add("rows", &In::rows)
      .add("type", &In::type)
      .add("hidden", &In::hidden)
      .add("scales", &In::scales)
      .add("scale_type", &In::scaleType)
      .add("scale_count", &In::scaleCount)
      .add("token_stride", [](In& in) -> int64_t& { return in.scaleStrides[0]; })
      .add("scale_stride", [](In& in) -> int64_t& { return in.scaleStrides[1]; })
      .add("quantize", &In::quantize)
      .add("scale_format", &In::scaleFormat);

  using Out = epcclDispatchOut_t;
  Fields<Out>(module, "DispatchOut", EPCCL_DISPATCH_OUT_INITIALIZER)
      .add("rows", &Out::rows)
      .add("capacity", &Out::capacity)
      .add("scales", &Out::scales)
      .add("scale_pitch", &Out::scalePitch)
      .add("ids", &Out::ids)
      .add("weights", &Out::weights)
      .add("source_ranks", &Out::sourceRanks)
      .add("source_tokens", &Out::sourceTokens)
      .add("expert_counts", &Out::expertCounts)
      .add("expert_offsets", &Out::expertOffsets)
      .add("rank_offsets", &Out::rankOffsets)
      .add("demand", &Out::demand)
      .add("expert_rows", &Out::expertRows)
      .add("weight_grads", &Out::weightGrads)
      .add("wait_nanoseconds", &Out::waitNanoseconds);
}

void bindCombine(nb::module_& module) {
  using In = epcclCombineIn_t;
  Fields<In>(module, "CombineIn", EPCCL_COMBINE_IN_INITIALIZER)
      .add("flags", &In::flags)
      .add("sms", &In::sms)
      .add("rows", &In::rows)
      .add("type", &In::type)
      .add("hidden", &In::hidden)
      .add("weight_grads", &In::weightGrads)
      .add("token_weights", &In::tokenWeights);

  using Out = epcclCombineOut_t;
  Fields<Out>(module, "CombineOut", EPCCL_COMBINE_OUT_INITIALIZER)
      .add("rows", &Out::rows)
      .add("tokens", &Out::tokens)
      .add("first_bias", [](Out& out) -> const void*& { return out.biases[0]; })
      .add("second_bias", [](Out& out) -> const void*& { return out.biases[1]; })
      .add("weight_grads", &Out::weightGrads)
      .add("wait_nanoseconds", &Out::waitNanoseconds);
}

void bindComm(nb::module_& module) {
  Fields<epcclConfig_t>(module, "Config", EPCCL_CONFIG_INITIALIZER)
      .add("device", &epcclConfig_t::device)
      .add("sms", &epcclConfig_t::sms)
      .add("no_nccl_reuse", &epcclConfig_t::noNcclReuse)
      .add("timeout_seconds", &epcclConfig_t::timeoutSeconds)
      .add("split_tokens", &epcclConfig_t::splitTokens)
      .add("split_row_bytes", &epcclConfig_t::splitRowBytes)
      .add("masking", &epcclConfig_t::masking);

  Fields<epcclCommInfo_t>(module, "Info", EPCCL_COMM_INFO_INITIALIZER)
      .add("nodes", &epcclCommInfo_t::nodes)
      .add("sms", &epcclCommInfo_t::sms)
      .add("reuses_nccl", &epcclCommInfo_t::reusesNccl)
      .add("workspace_bytes", &epcclCommInfo_t::workspaceBytes);

  module.def("unique_id", [] {
    epcclUniqueId id;
    check(epcclGetUniqueId(&id));
    return nb::bytes(id.internal, sizeof id.internal);
  });

  nb::class_<Comm>(module, "Comm")
      .def(nb::init<int, const nb::bytes&, int, uintptr_t, const epcclConfig_t&>())
      .def("info", [](const Comm& comm) { return comm.info(); })
      .def("destroyed", &Comm::destroyed)
      .def("destroy", &Comm::destroy)
      .def("check", &Comm::checkAsync)
      .def("set_mask", &Comm::setMask)
      .def("get_mask", &Comm::getMask)
      .def("abort", [](const Comm& comm) { check(epcclCommAbort(comm.get())); })
      .def("set_timeout",
           [](const Comm& comm, double seconds) { check(epcclCommSetTimeout(comm.get(), seconds)); })
      .def("plan_sizes", [](const Comm& comm, const epcclShape_t& shape) {
        size_t bytes = 0;
        int64_t worstCapacity = 0;
        check(epcclPlanGetSizes(comm.get(), &shape, &bytes, &worstCapacity));
        return nb::make_tuple(bytes, worstCapacity);
      });
}

void bindPlan(nb::module_& module) {
  Fields<epcclShape_t>(module, "Shape", EPCCL_SHAPE_INITIALIZER)
      .add("experts", &epcclShape_t::experts)
      .add("topk", &epcclShape_t::topk)
      .add("layout", &epcclShape_t::layout)
      .add("local_experts", &epcclShape_t::localExperts)
      .add("alignment", &epcclShape_t::alignment)
      .add("max_tokens", &epcclShape_t::maxTokens)
      .add("max_recv_tokens", &epcclShape_t::maxRecvTokens)
      .add("direct", &epcclShape_t::direct);

  nb::class_<Plan>(module, "Plan")
      .def(nb::init<Comm&, const epcclShape_t&, nb::handle, size_t>(), nb::keep_alive<1, 2>())
      .def("route", &Plan::call<epcclRoute, epcclDispatchIn_t, epcclDispatchOut_t>)
      .def("dispatch", &Plan::call<epcclDispatch, epcclDispatchIn_t, epcclDispatchOut_t>)
      .def("combine", &Plan::call<epcclCombine, epcclCombineIn_t, epcclCombineOut_t>)
      .def("complete", &Plan::complete)
      .def("wait_counts", &Plan::waitCounts)
      .def("slot_rows", &Plan::slotRows);
}

}  // namespace
}  // namespace epccl::python

NB_MODULE(_native, module) {
  using namespace epccl::python;
  nanobind::set_leak_warnings(false);  // frameworks keep their buffers until the process ends
  bindErrors(module);
  bindConstants(module);
  bindDispatch(module);
  bindCombine(module);
  bindComm(module);
  bindPlan(module);
  bindSizes(module);
}
