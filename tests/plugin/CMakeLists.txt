epccl_add_test(plugin_test LABEL host SOURCES plugin_test.cc FILTER "-*OnVerbs*"
               ENVIRONMENT EPCCL_SOCKET_IFNAME=lo EPCCL_TRANSPORT=tcp)
add_dependencies(plugin_test nccl-net-epccl)

# One entry for the whole program, since starting a process takes long in the guest.
add_test(NAME rdma.plugin_test COMMAND plugin_test)
set_tests_properties(rdma.plugin_test PROPERTIES LABELS rdma TIMEOUT 400
                     ENVIRONMENT "EPCCL_SOCKET_IFNAME=lo;EPCCL_TRANSPORT=verbs")

add_test(NAME host.Plugin.ExportsOnlyItsTablesAndNeedsNoDriver
         COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/symbols_test" $<TARGET_FILE:nccl-net-epccl>)
set_tests_properties(host.Plugin.ExportsOnlyItsTablesAndNeedsNoDriver PROPERTIES LABELS host)

epccl_add_test(two_sided_test LABEL host SOURCES connection_test.cc verbs_test.cc LINK epccl_two_sided
               FILTER "-Verbs.*" ENVIRONMENT EPCCL_SOCKET_IFNAME=lo EPCCL_TRANSPORT=tcp)
add_test(NAME rdma.two_sided_test COMMAND two_sided_test "--gtest_filter=Connection.*:Verbs.*")
set_tests_properties(rdma.two_sided_test PROPERTIES LABELS rdma TIMEOUT 400
                     ENVIRONMENT "EPCCL_SOCKET_IFNAME=lo;EPCCL_TRANSPORT=verbs")

add_library(fake_cuda SHARED fake_cuda.cc)
target_link_libraries(fake_cuda PRIVATE epccl::cuda_headers)
epccl_add_include_roots(fake_cuda PRIVATE)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
                                           LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/fake-cuda")
epccl_add_test(one_sided_test LABEL host SOURCES one_sided_test.cc LINK fake_cuda epccl_base FILTER "-*OnSoftRoce*"
               ENVIRONMENT EPCCL_SOCKET_IFNAME=lo EPCCL_TRANSPORT=tcp)
target_link_options(one_sided_test PRIVATE LINKER:--no-as-needed) # so that the plugin finds the stand-in
add_dependencies(one_sided_test nccl-net-epccl)
add_test(NAME rdma.one_sided_test COMMAND one_sided_test "--gtest_filter=-*OnTcp*")
set_tests_properties(rdma.one_sided_test PROPERTIES LABELS rdma TIMEOUT 400
                     ENVIRONMENT "EPCCL_SOCKET_IFNAME=lo;EPCCL_TRANSPORT=verbs")

add_library(waiting_kernel STATIC EXCLUDE_FROM_ALL waiting_kernel.cu)
target_link_libraries(waiting_kernel PUBLIC epccl::cudart)
epccl_add_include_roots(waiting_kernel PRIVATE)
epccl_add_test(one_sided_gpu_test LABEL gpu SOURCES one_sided_gpu_test.cc LINK waiting_kernel epccl_two_sided
               ENVIRONMENT EPCCL_SOCKET_IFNAME=lo EPCCL_TRANSPORT=tcp)
add_dependencies(one_sided_gpu_test nccl-net-epccl)

add_executable(net_bench bench.cc)
target_link_libraries(net_bench PRIVATE epccl_two_sided epccl_topology)
set_target_properties(net_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
