epccl_add_library(epccl_api
  SOURCES all_to_all.cc arguments.cc balancing.cc combine.cc communicators.cc dispatch.cc entry.cc id_counts.cc
          masks.cc plan.cc
  LINK epccl_comm)
