epccl_add_test(proxy_test LABEL host SOURCES proxy_test.cc LINK epccl_proxy
               ENVIRONMENT EPCCL_SOCKET_IFNAME=lo EPCCL_TRANSPORT=tcp)
add_test(NAME rdma.proxy_test COMMAND proxy_test --gtest_filter=*CarriesEveryKind*)
set_tests_properties(rdma.proxy_test PROPERTIES LABELS rdma TIMEOUT 400
                     ENVIRONMENT "EPCCL_SOCKET_IFNAME=lo;EPCCL_TRANSPORT=verbs")

epccl_add_test(nodes_test LABEL host FILTER "-Gpu*" SOURCES nodes_test.cc LINK epccl_test_support epccl_api)
epccl_register_tests(nodes_test LABEL gpu FILTER "Gpu*")
target_compile_definitions(nodes_test PRIVATE EPCCL_CLUSTERS_PAGE="${PROJECT_SOURCE_DIR}/docs/clusters.md")

add_executable(proxy_bench EXCLUDE_FROM_ALL bench.cc)
target_link_libraries(proxy_bench PRIVATE epccl epccl_headers epccl::cudart)
set_target_properties(proxy_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

add_executable(proxy_rate_bench EXCLUDE_FROM_ALL rate_bench.cc)
target_link_libraries(proxy_rate_bench PRIVATE epccl_proxy epccl_bootstrap fake_verbs)
epccl_add_include_roots(proxy_rate_bench PRIVATE)
set_target_properties(proxy_rate_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
