epccl_add_library(epccl_topology SOURCES machine.cc nic.cc nodes.cc LINK epccl_memory epccl_net epccl::hwloc)
