epccl_add_library(epccl_proxy SOURCES carrier.cc notes.cc proxy.cc LINK epccl_net epccl_protocol)
