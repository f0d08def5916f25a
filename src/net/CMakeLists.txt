if(TARGET epccl::fabric)
  set(ofi ofi/device.cc ofi/library.cc ofi/port.cc ofi/rma_endpoint.cc ofi/sender.cc)
else()
  set(ofi ofi/left_out.cc)
endif()

epccl_add_library(epccl_net
  SOURCES devices.cc gdr_self_test.cc interface/close_message.cc interface/device.cc interface/rma_endpoint.cc interface/sysfs.cc
          ${ofi} ofi/messages.cc
          rail_map.cc rail_trials.cc rails.cc tcp/device.cc tcp/frames.cc tcp/rma_endpoint.cc tcp/worker_pool.cc
          verbs/adapter.cc verbs/connection_info.cc verbs/data_direct.cc verbs/device.cc verbs/gid.cc verbs/library.cc
          verbs/peer_connection.cc verbs/queue_pair.cc verbs/rma_endpoint.cc verbs/watcher.cc
  LINK epccl_base $<TARGET_NAME_IF_EXISTS:epccl::fabric> epccl::verbs)
