# What reads other ranks' messages. Apart, so that the fuzzers need not build the engines.
epccl_add_library(epccl_rendezvous
  SOURCES descriptor_limit.cc frames.cc hub.cc remote_roll.cc rendezvous.cc status.cc unique_id.cc
  LINK epccl_proxy)

epccl_add_library(epccl_comm
  SOURCES borrowed_nccl.cc communicator.cc engines.cc host_counts.cc mailbox.cc nccl_library.cc network.cc nodes.cc
          options.cc owned_nccl.cc probe.cc profile.cc refusals.cc roll.cc sharing.cc vote.cc watchdog.cc windows.cc
  LINK epccl_rendezvous epccl_host epccl_cuda epccl_machine epccl::cudart)
