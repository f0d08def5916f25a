if(EPCCL_SANITIZE)
  set(filter "-GuardedNodes.*") # over a hundred threads, and guards of their own
endif()
epccl_add_test(cpu_test LABEL host SOURCES engine_test.cc guard_test.cc memory_test.cc row_kernels_test.cc
               LINK epccl_cpu epccl_proxy epccl_reference FILTER "${filter}" ENVIRONMENT EPCCL_SOCKET_IFNAME=lo)
