epccl_add_library(epccl_two_sided
  SOURCES devices.cc interface/connection.cc interface/handshake.cc interface/team.cc tcp/carrier.cc
          tcp/connection.cc tcp/copier.cc tcp/cuda_driver.cc tcp/device.cc tcp/streams.cc
          verbs/carrier.cc verbs/device.cc verbs/queue_pair_set.cc verbs/receiver.cc verbs/sender.cc
  LINK epccl_net)
target_include_directories(epccl_two_sided PUBLIC "${PROJECT_SOURCE_DIR}") # for "plugin/..."

epccl_add_shared_library(nccl-net-epccl EXPORTS exports.map SOURCES one_sided.cc rma_tables.cc state.cc tables.cc
                         LINK epccl_two_sided)
