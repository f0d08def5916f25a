epccl_add_library(epccl_status SOURCES rejected_calls.cc status.cc LINK epccl_protocol)
