epccl_add_library(epccl_protocol SOURCES fault.cc inbox.cc plan.cc tiling.cc topology.cc workspace.cc LINK epccl_base)
