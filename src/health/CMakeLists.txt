epccl_add_library(epccl_health
  SOURCES departure_policy.cc failure_detector.cc liveness.cc remote_liveness.cc retry_timer.cc socket_liveness.cc
          watchdog.cc workspace_reader.cc
  LINK epccl_bootstrap epccl_proxy)
