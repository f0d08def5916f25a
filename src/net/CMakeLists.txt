epccl_add_library(epccl_net
  SOURCES access_proof.cc devices.cc handshake.cc mesh.cc sysfs.cc transport.cc
          tcp/crew.cc tcp/device.cc tcp/frames.cc tcp/mesh.cc tcp/stream.cc
          verbs/adapter.cc verbs/device.cc verbs/endpoint.cc verbs/gid.cc verbs/library.cc verbs/link.cc
          verbs/mesh.cc verbs/mesh_line.cc verbs/queue_pair.cc verbs/receiver.cc verbs/sender.cc verbs/watcher.cc
  LINK epccl_base epccl::verbs)
