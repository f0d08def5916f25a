epccl_add_library(epccl_comm
  SOURCES communicator.cc creation.cc engines.cc fixtures.cc host_counts.cc join.cc link_rings.cc network.cc
          options.cc peer_info.cc plan.cc regroup.cc
  LINK epccl_nccl epccl_topology epccl_health epccl_memory epccl_cpu epccl_gpu epccl::cudart)
