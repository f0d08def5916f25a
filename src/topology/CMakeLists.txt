epccl_add_library(epccl_topology SOURCES cpu_quota.cc machine.cc nic.cc nodes.cc nvlink.cc peer_rules.cc topology_file.cc
                  LINK epccl_memory epccl_net epccl::hwloc)
