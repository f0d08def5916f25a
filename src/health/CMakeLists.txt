epccl_add_library(epccl_health
  SOURCES admission.cc departure_policy.cc failure_detector.cc gossip.cc judge.cc liveness.cc postbox.cc
          remote_liveness.cc retry_timer.cc rounds.cc socket_liveness.cc watchdog.cc workspace_reader.cc
  LINK epccl_bootstrap epccl_proxy)
