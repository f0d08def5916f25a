epccl_add_library(epccl_memory SOURCES handle_exchange.cc registered_buffer.cc registry.cc sharing.cc LINK epccl_bootstrap)
