epccl_add_tool(epccl-info SOURCES gpus.cc main.cc LINK epccl_net epccl_topology)
