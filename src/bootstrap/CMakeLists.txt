epccl_add_library(epccl_bootstrap SOURCES client.cc descriptor_limit.cc frames.cc ipc_socket.cc root.cc unique_id.cc
                  LINK epccl_status)
