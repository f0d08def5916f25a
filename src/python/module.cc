// epccl._native: the C API with tensors for pointers and exceptions for results, and the library's arithmetic
// on sizes. epccl/_native.pyi gives the types.
#include "base/settings.h"
#include "protocol/plan.h"
#include "python/calls.h"
#include "python/pool.h"
#include "python/replicas.h"
#include "python/sizes.h"

namespace epccl::python {
namespace {

using namespace nb::literals;

template <class Call>
nb::object noneIfUnfit(const Call& call) {
  try {
    return call();
  } catch (const Unfit&) {
    return nb::none();
  }
}

void bindErrors(nb::module_& module) {
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<RemoteError> remote(module, "RemoteError", error);
  const nb::exception<ArgumentError> argument(module, "ArgumentError",
                                              nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  const nb::exception<DataError> data(module, "DataError", argument);
  for (const nb::handle type : std::initializer_list<nb::handle>{error, remote, argument, data}) {
    nb::setattr(type, "__module__", nb::str("epccl"));
  }
}

void bindConstants(nb::module_& module) {
  const std::pair<const char*, int> constants[] = {
      {"VERSION_CODE", EPCCL_VERSION_CODE},
      {"MAX_TOPK", EPCCL_MAX_TOPK},
      {"MAX_EXPERTS", EPCCL_MAX_EXPERTS},
      {"MAX_EXPERT_PLACES", EPCCL_MAX_EXPERT_PLACES},
      {"ROUTE_WORDS", sizeof(SlotRoute) / sizeof(int32_t)},
      {"TARGET_RANK_UNIT", makeTarget(1, 0)},
  };
  static_assert(offsetof(SlotRoute, target) == 0, "Plan.places() reads a route's first word");
  for (const auto& [name, value] : constants) module.attr(name) = value;
}

void readAgreed(const nb::dict& settings, epcclConfig_t& config) {
  config.noNcclReuse = nb::cast<bool>(settings["no_nccl_reuse"]) ? 1 : 0;
  config.splitTokens = nb::cast<int64_t>(settings["split_tiles"]);
  config.splitRowBytes = kMaxTileBytes;
  config.masking = nb::cast<bool>(settings["masking"]) ? 1 : 0;
  config.maxRanks = nb::cast<int64_t>(settings["max_ranks"]);
  config.growsAcrossNodes = nb::cast<bool>(settings["grows_across_nodes"]) ? 1 : 0;
}

void createComm(Comm* self, int ranks, const nb::bytes& uniqueId, int rank, uintptr_t ncclComm,
                const nb::dict& settings) {
  const nb::object device = settings["device"];
  epcclConfig_t config = EPCCL_CONFIG_INITIALIZER;
  config.device = device.attr("type").equal(nb::str("cuda")) ? epcclDeviceCuda : epcclDeviceHost;
  config.sms = nb::cast<int>(settings["sms"]);
  config.timeoutSeconds = nb::cast<double>(settings["timeout"]);
  if (ranks != Comm::kJoins) readAgreed(settings, config);
  new (self) Comm(ranks, uniqueId, rank, ncclComm, config, device);
}

// For the calls whose tensors Python has checked.
template <class Call>
void runOnCurrentStream(Comm& comm, const Call& call, bool waitsForGpu = false) {
  epcclComm_t handle = comm.get();
  cudaStream_t stream = Transfer(comm.device(), nb::none()).begin();
  comm.run([&] { return call(handle, stream); }, waitsForGpu);
}

void setMask(Comm& comm, int rank, bool masked) {
  runOnCurrentStream(comm, [&](epcclComm_t handle, cudaStream_t stream) {
    return epcclCommSetMask(handle, rank, masked ? 1 : 0, stream);
  });
}

void getMask(Comm& comm, uintptr_t mask) {
  runOnCurrentStream(comm, [&](epcclComm_t handle, cudaStream_t stream) {
    return epcclCommGetMask(handle, reinterpret_cast<int32_t*>(mask), stream);
  });
}

nb::list maskedIn(const std::vector<int32_t>& mask) {
  nb::list masked;
  for (size_t rank = 0; rank < mask.size(); ++rank) {
    if (mask[rank] != 0) masked.append(rank);
  }
  return masked;
}

nb::tuple agree(Comm& comm) {
  std::vector<int32_t> mask(comm.info().nranks);
  int changed = 0;
  runOnCurrentStream(
      comm,
      [&](epcclComm_t handle, cudaStream_t stream) {
        return epcclCommAgree(handle, mask.data(), &changed, stream);
      },
      true);
  return nb::make_tuple(maskedIn(mask), changed != 0);
}

nb::list admit(Comm& comm, double seconds) {
  std::vector<int32_t> mask(comm.info().nranks);
  runOnCurrentStream(
      comm,
      [&](epcclComm_t handle, cudaStream_t stream) {
        return epcclCommAdmit(handle, seconds, mask.data(), stream);
      },
      true);
  return maskedIn(mask);
}

nb::bytes tokenOf(const Comm& comm) {
  epcclUniqueId token;
  check(epcclCommGetToken(comm.get(), &token));
  return nb::bytes(token.internal, sizeof token.internal);
}

// In bytes.
void allToAll(Comm& comm, uintptr_t sent, int64_t sendCapacity, uintptr_t sendCounts, uintptr_t received,
              int64_t recvCapacity, uintptr_t recvCounts) {
  runOnCurrentStream(comm, [&](epcclComm_t handle, cudaStream_t stream) {
    return epcclAllToAllv(reinterpret_cast<void*>(sent), sendCapacity, reinterpret_cast<int64_t*>(sendCounts),
                          reinterpret_cast<void*>(received), recvCapacity,
                          reinterpret_cast<int64_t*>(recvCounts), ncclUint8, handle, stream);
  });
}

nb::tuple statsOf(const Comm& comm) {
  epcclCommStats_t stats = EPCCL_COMM_STATS_INITIALIZER;
  check(epcclCommGetStats(comm.get(), &stats));
  return nb::make_tuple(stats.peerRows, stats.netRows, stats.wireBytes, stats.wireMessages, stats.kernel);
}

nb::tuple infoOf(const Comm& comm) {
  epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
  check(epcclCommGetInfo(comm.get(), &info));
  return nb::make_tuple(info.nranks, info.nodes, info.node, info.sms, info.reusesNccl != 0,
                        info.workspaceBytes);
}

double secondsOfSetting(const char* name) {
  try {
    return settings::seconds(name);
  } catch (const std::exception& error) {
    throw ArgumentError(error.what());
  }
}

void bindComm(nb::module_& module) {
  module.def("seconds_of_setting", secondsOfSetting);
  module.def("unique_id", [] {
    epcclUniqueId id;
    check(epcclGetUniqueId(&id));
    return nb::bytes(id.internal, sizeof id.internal);
  });

  nb::class_<Comm>(module, "Comm")
      .def("__init__", createComm)
      .def("info", infoOf)
      .def("stats", statsOf)
      .def("destroyed", &Comm::destroyed)
      .def("destroy", &Comm::destroy)
      .def("check", &Comm::checkAsync)
      .def("pool", &Comm::pool)
      .def("set_pool", &Comm::setPool)
      .def("set_mask", setMask)
      .def("get_mask", getMask)
      .def("agree", agree)
      .def("token", tokenOf)
      .def("admit", admit)
      .def("suspend", [](Comm& comm) { runOnCurrentStream(comm, epcclCommSuspend, true); })
      .def("resume",
           [](Comm& comm) {
             runOnCurrentStream(
                 comm, [](epcclComm_t handle, cudaStream_t /*stream*/) { return epcclCommResume(handle); },
                 true);
           })
      .def("all_to_all", allToAll)
      .def("barrier", barrier)
      .def(
          "count_ids",
          [](Comm& comm, nb::handle ids, nb::handle experts) {
            return noneIfUnfit([&] { return countIds(comm, ids, experts); });
          },
          "ids"_a.none(), "experts"_a.none())
      .def("abort", [](const Comm& comm) { check(epcclCommAbort(comm.get())); })
      .def("refuse", &Comm::refuse)
      .def("set_timeout",
           [](const Comm& comm, double seconds) { check(epcclCommSetTimeout(comm.get(), seconds)); })
      .def("dispatch", [](nb::handle comm, nb::handle routes, nb::handle payload, bool refuseGrad) {
        return noneIfUnfit([&] { return dispatch(comm, routes, payload, refuseGrad); });
      });
}

void bindRouting(nb::module_& module) {
  nb::class_<Routing>(module, "Routing")
      .def("complete", &Routing::complete)
      .def("refuse", [](const Routing& routing, const char* reason) { routing.comm().refuse(reason); })
      .def("slot_rows", &Routing::slotRows)
      .def("routes", &Routing::routes)
      .def("redispatch",
           [](Routing& routing, nb::handle payload, bool refuseGrad) {
             return noneIfUnfit([&] { return redispatch(routing, payload, refuseGrad); });
           })
      .def("combine",
           [](Routing& routing, nb::handle request, bool refuseGrad) {
             return noneIfUnfit([&] { return combine(routing, request, refuseGrad); });
           })
      .def(
          "spread_gradient",
          [](Routing& routing, nb::handle payload, nb::handle expertRows) {
            return noneIfUnfit([&] { return spreadGradient(routing, payload, expertRows); });
          },
          "payload"_a, "expert_rows"_a.none());
}

}  // namespace
}  // namespace epccl::python

NB_MODULE(_native, module) {
  using namespace epccl::python;
  nanobind::set_leak_warnings(false);  // frameworks keep their buffers until the process ends
  bindErrors(module);
  bindConstants(module);
  bindComm(module);
  bindRouting(module);
  bindPool(module);
  bindReplicas(module);
  bindSizes(module);
}
