epccl_add_library(epccl_memory SOURCES registry.cc sharing.cc LINK epccl_bootstrap)
