epccl_add_test(proxy_test LABEL host SOURCES proxy_test.cc LINK epccl_proxy
               ENVIRONMENT EPCCL_SOCKET_IFNAME=lo EPCCL_TRANSPORT=tcp)

epccl_add_test(nodes_test LABEL host FILTER "-Gpu*" SOURCES nodes_test.cc LINK epccl_test_support epccl_api)
epccl_register_tests(nodes_test LABEL gpu FILTER "Gpu*")
target_compile_definitions(nodes_test PRIVATE EPCCL_CLUSTERS_PAGE="${PROJECT_SOURCE_DIR}/docs/clusters.md")

add_executable(proxy_bench EXCLUDE_FROM_ALL bench.cc)
target_link_libraries(proxy_bench PRIVATE epccl epccl_headers epccl::cudart)
set_target_properties(proxy_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
