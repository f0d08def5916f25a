epccl_add_library(epccl_comm
  SOURCES borrowed_nccl.cc communicator.cc descriptor_limit.cc engines.cc frames.cc host_counts.cc hub.cc mailbox.cc
          nccl_library.cc network.cc nodes.cc options.cc owned_nccl.cc probe.cc profile.cc refusals.cc remote_roll.cc
          rendezvous.cc roll.cc sharing.cc status.cc unique_id.cc vote.cc watchdog.cc windows.cc
  LINK epccl_host epccl_cuda epccl_proxy epccl_machine epccl::cudart)
