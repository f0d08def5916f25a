epccl_add_library(epccl_proxy SOURCES control_message.cc progress.cc proxy.cc LINK epccl_net epccl_protocol)
