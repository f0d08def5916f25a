#include "net/verbs/library.h"

#include <array>
#include <cstring>

#include "base/error.h"
#include "base/shared_library.h"

namespace epccl::net::verbs {
namespace {

Library bindAll() {
  std::string why;
  const std::optional<SharedLibrary> file = SharedLibrary::load("libibverbs.so.1", &why);
  if (!file) fail(ncclSystemError, "{} (install rdma-core)", why);
  Library library{};
  file->bind(library.getDeviceList, "ibv_get_device_list");
  file->bind(library.freeDeviceList, "ibv_free_device_list");
  file->bind(library.openDevice, "ibv_open_device");
  file->bind(library.closeDevice, "ibv_close_device");
  file->bind(library.queryDevice, "ibv_query_device");
  file->bind(library.queryPort, "ibv_query_port");
  file->bind(library.queryGid, "_ibv_query_gid_ex");
  file->bind(library.queryGidTable, "_ibv_query_gid_table");
  file->bind(library.getAsyncEvent, "ibv_get_async_event");
  file->bind(library.ackAsyncEvent, "ibv_ack_async_event");
  file->bind(library.allocPd, "ibv_alloc_pd");
  file->bind(library.deallocPd, "ibv_dealloc_pd");
  file->bind(library.regMr, "ibv_reg_mr_iova2");
  file->bindOptional(library.regDmaBufMr, "ibv_reg_dmabuf_mr");
  file->bind(library.deregMr, "ibv_dereg_mr");
  file->bind(library.createChannel, "ibv_create_comp_channel");
  file->bind(library.destroyChannel, "ibv_destroy_comp_channel");
  file->bind(library.getCqEvent, "ibv_get_cq_event");
  file->bind(library.ackCqEvents, "ibv_ack_cq_events");
  file->bind(library.createCq, "ibv_create_cq");
  file->bind(library.destroyCq, "ibv_destroy_cq");
  file->bind(library.createQp, "ibv_create_qp");
  file->bind(library.modifyQp, "ibv_modify_qp");
  file->bindOptional(library.queryEce, "ibv_query_ece");
  file->bindOptional(library.setEce, "ibv_set_ece");
  file->bind(library.destroyQp, "ibv_destroy_qp");
  file->bind(library.statusText, "ibv_wc_status_str");
  file->bind(library.eventText, "ibv_event_type_str");

  // Before Linux 5.12 a fork would otherwise move pages from under the NIC. Later, the call does nothing.
  decltype(&ibv_fork_init) forkInit = nullptr;
  file->bind(forkInit, "ibv_fork_init");
  (void)forkInit();
  return library;
}

// Has no destructor, so that objects destroyed at exit can still use it.
struct Binding {
  Binding() {
    try {
      library = bindAll();
    } catch (const Error& error) {
      std::strncpy(failure.data(), error.what(), failure.size() - 1);
    }
  }

  Library library{};
  std::array<char, 256> failure{};
};

}  // namespace

const Library* Library::find(std::string* why) {
  static const Binding binding;
  if (binding.failure[0] == 0) return &binding.library;
  if (why != nullptr) *why = binding.failure.data();
  return nullptr;
}

}  // namespace epccl::net::verbs
