#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <string>

namespace epccl::net::verbs {

// libibverbs, bound at run time. Posting and polling need no entry: they are inline calls into the provider.
struct Library {
  // Null where libibverbs is missing or too old; `why` then says so.
  static const Library* find(std::string* why = nullptr);

  decltype(&ibv_get_device_list) getDeviceList;
  decltype(&ibv_free_device_list) freeDeviceList;
  decltype(&ibv_open_device) openDevice;
  decltype(&ibv_close_device) closeDevice;
  decltype(&ibv_query_device) queryDevice;
  int (*queryPort)(ibv_context*, uint8_t port, ibv_port_attr*);
  decltype(&_ibv_query_gid_ex) queryGid;
  decltype(&_ibv_query_gid_table) queryGidTable;
  decltype(&ibv_get_async_event) getAsyncEvent;
  decltype(&ibv_ack_async_event) ackAsyncEvent;
  decltype(&ibv_alloc_pd) allocPd;
  decltype(&ibv_dealloc_pd) deallocPd;
  decltype(&ibv_reg_mr_iova2) regMr;
  decltype(&ibv_reg_dmabuf_mr) regDmaBufMr;  // Null before rdma-core 34.
  decltype(&ibv_dereg_mr) deregMr;
  decltype(&ibv_create_comp_channel) createChannel;
  decltype(&ibv_destroy_comp_channel) destroyChannel;
  decltype(&ibv_get_cq_event) getCqEvent;
  decltype(&ibv_ack_cq_events) ackCqEvents;
  decltype(&ibv_create_cq) createCq;
  decltype(&ibv_destroy_cq) destroyCq;
  decltype(&ibv_create_qp) createQp;
  decltype(&ibv_modify_qp) modifyQp;
  decltype(&ibv_query_ece) queryEce;  // Both are null before rdma-core 31.
  decltype(&ibv_set_ece) setEce;
  decltype(&ibv_destroy_qp) destroyQp;
  decltype(&ibv_wc_status_str) statusText;
  decltype(&ibv_event_type_str) eventText;
};

// For code that holds a verbs object, which proves that the library was found.
inline const Library& ibv() { return *Library::find(); }

struct Destroy {
  void operator()(ibv_device** list) const { ibv().freeDeviceList(list); }
  void operator()(ibv_context* context) const { ibv().closeDevice(context); }
  void operator()(ibv_pd* domain) const { ibv().deallocPd(domain); }
  void operator()(ibv_mr* region) const { ibv().deregMr(region); }
  void operator()(ibv_comp_channel* channel) const { ibv().destroyChannel(channel); }
  void operator()(ibv_cq* queue) const { ibv().destroyCq(queue); }
  void operator()(ibv_qp* pair) const { ibv().destroyQp(pair); }
};

template <typename Object>
using Owned = std::unique_ptr<Object, Destroy>;

}  // namespace epccl::net::verbs
