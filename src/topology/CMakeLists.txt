epccl_add_library(epccl_topology SOURCES machine.cc nodes.cc LINK epccl_memory epccl::hwloc)
