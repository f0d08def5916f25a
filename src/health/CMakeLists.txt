epccl_add_library(epccl_health SOURCES liveness.cc remote_liveness.cc watchdog.cc workspace_reader.cc
                  LINK epccl_bootstrap epccl_proxy)
