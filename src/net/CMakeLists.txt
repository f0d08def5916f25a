epccl_add_library(epccl_net
  SOURCES devices.cc gdr_self_test.cc interface/device.cc interface/rma_endpoint.cc interface/sysfs.cc
          rail_map.cc rail_trials.cc rails.cc tcp/device.cc tcp/frames.cc tcp/rma_endpoint.cc tcp/worker_pool.cc
          verbs/adapter.cc verbs/connection_info.cc verbs/device.cc verbs/gid.cc verbs/library.cc
          verbs/peer_connection.cc verbs/queue_pair.cc verbs/rma_endpoint.cc verbs/watcher.cc
  LINK epccl_base epccl::verbs)
