epccl_add_test(net_test LABEL host SOURCES devices_test.cc machine_test.cc ofi_test.cc rma_test.cc
               LINK epccl_net epccl_topology FILTER "-Verbs.*:Libfabric.*" ENVIRONMENT EPCCL_SOCKET_IFNAME=lo EPCCL_TRANSPORT=tcp)

# One entry for the whole program, since starting a process takes long in the guest.
add_test(NAME rdma.net_test COMMAND net_test "--gtest_filter=RmaEndpoint.*:Devices.*:Verbs.*")
set_tests_properties(rdma.net_test PROPERTIES LABELS rdma TIMEOUT 400
                     ENVIRONMENT "EPCCL_SOCKET_IFNAME=lo;EPCCL_TRANSPORT=verbs")

add_test(NAME host.Info.ReportsTcp COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/info_test" $<TARGET_FILE:epccl-info> tcp)
set_tests_properties(host.Info.ReportsTcp PROPERTIES LABELS host)
add_test(NAME rdma.Info.ReportsVerbs COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/info_test" $<TARGET_FILE:epccl-info> verbs)
set_tests_properties(rdma.Info.ReportsVerbs PROPERTIES LABELS rdma)

include(libfabric.cmake)

if(CMAKE_CROSSCOMPILING)
  add_test(NAME qemu.sweep COMMAND epccl-perf --device host -t 4 --nodes 2 --tokens 1,40 --hidden 1024 --experts 16
                                   --layout rank,expert,masked --fp8 -n 2 -w 1)
  set_tests_properties(qemu.sweep PROPERTIES LABELS qemu TIMEOUT 300 ENVIRONMENT EPCCL_SOCKET_IFNAME=lo)
endif()

add_library(fake_verbs SHARED fake_couriers.cc fake_verbs.cc fake_wire.cc)
target_link_libraries(fake_verbs PUBLIC epccl::verbs PRIVATE epccl_headers)
target_compile_options(fake_verbs PRIVATE -O0)
epccl_add_include_roots(fake_verbs PRIVATE)
set_target_properties(fake_verbs PROPERTIES OUTPUT_NAME ibverbs SOVERSION 1 CXX_VISIBILITY_PRESET default
                                            LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/fake-verbs")

# It only has the name of the vendor's library, and leads to the functions in the stand-in.
file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_library(fake_mlx5 SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.cc")
target_link_libraries(fake_mlx5 PUBLIC fake_verbs)
target_link_options(fake_mlx5 PUBLIC LINKER:--no-as-needed)
set_target_properties(fake_mlx5 PROPERTIES OUTPUT_NAME mlx5 SOVERSION 1
                                           LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/fake-verbs")

epccl_add_test(verbs_test LABEL host SOURCES verbs_test.cc LINK epccl_two_sided epccl_protocol fake_mlx5
               ENVIRONMENT EPCCL_SOCKET_IFNAME=lo EPCCL_TRANSPORT=verbs)
add_dependencies(verbs_test nccl-net-epccl)

# The stand-in at its worst, for a program to link or to preload.
add_library(worst_fabric OBJECT worst_fabric.cc)
target_link_libraries(worst_fabric PUBLIC fake_verbs epccl_headers)
epccl_add_include_roots(worst_fabric PRIVATE)
add_library(preloaded_fabric MODULE)
target_link_libraries(preloaded_fabric PRIVATE worst_fabric epccl::cudart)
set_target_properties(preloaded_fabric PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/fake-verbs")
set(through_fabric "${CMAKE_CURRENT_SOURCE_DIR}/on_fabric")

# The API's cases on it. On a GPU the link rings lie in its memory, and the proxy must flush.
add_executable(api_test_on_fabric $<TARGET_OBJECTS:api_test> $<TARGET_OBJECTS:worst_fabric>)
get_target_property(libraries api_test LINK_LIBRARIES)
target_link_libraries(api_test_on_fabric PRIVATE fake_verbs ${libraries})
set_target_properties(api_test_on_fabric PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
# Or a real libibverbs on LD_LIBRARY_PATH would take the place of the stand-in.
target_link_options(api_test_on_fabric PRIVATE LINKER:--disable-new-dtags)
set(cases Smoke.RankMajor Smoke.Masked Smoke.AllToAllv Routing.Idle Split.CallsBeyond)
set(on_fabric EPCCL_TEST_SMALL=1 EPCCL_TEST_KEEP=1 EPCCL_LINK_RING_BYTES=1 EPCCL_IB_QPS_PER_CONNECTION=2)
set(on_gpu ${on_fabric} EPCCL_TEST_TIMEOUT=20 EPCCL_TEST_GPUDIRECT=1 EPCCL_TEST_HIDE_WRITES=1)
epccl_test_on_nodes(host fabric api_test_on_fabric ENGINE Cpu NODES 2x2 CASES ${cases} Property.DefaultSettings Processes.
                    ENVIRONMENT ${on_fabric} EPCCL_IB_BYTES_IN_FLIGHT=20K THROUGH ${through_fabric})
epccl_test_on_nodes(gpu fabric api_test_on_fabric ENGINE Gpu NODES 2x2 CASES ${data} Decode. Graphs.Replay EXCEPT ${own_size}
                    ENVIRONMENT ${on_gpu} NCCL_NET_FORCE_FLUSH=1 THROUGH ${through_fabric})

# A program that knows nothing of it, with a process for each rank.
if(NOT EPCCL_SANITIZE)
  set(sweep ${through_fabric} --preload $<TARGET_FILE_DIR:preloaded_fabric> $<TARGET_FILE:epccl-perf> --ranks 4 --nodes 2
            --tokens 1,40 --hidden 2048 --experts 16 --layout rank,masked -n 2 -w 1 -T 30)
  add_test(NAME host.nodes.fabric.processes COMMAND ${sweep} --device host)
  set_tests_properties(host.nodes.fabric.processes PROPERTIES LABELS host TIMEOUT 120)
endif()

epccl_add_test(fabric_test LABEL host FILTER "-Gpu/*" SOURCES fabric_test.cc LINK epccl_test_support epccl_api fake_verbs)
if(COMMAND epccl_add_emulated)
  epccl_add_emulated(fabric_test_emulated fabric_test)
  set(emulated EPCCL_TEST_REQUIRE_GPU=1 EPCCL_TEST_SMALL=1 EPCCL_TEST_TIMEOUT=50)
  epccl_register_tests(fabric_test_emulated LABEL host FILTER "Gpu/*" ENVIRONMENT ${emulated})
  epccl_add_emulated(api_test_on_fabric_emulated api_test_on_fabric)
  target_sources(api_test_on_fabric_emulated PRIVATE $<TARGET_OBJECTS:api_test> $<TARGET_OBJECTS:worst_fabric>)
  target_link_options(api_test_on_fabric_emulated PRIVATE LINKER:--disable-new-dtags)
  epccl_test_on_nodes(host emulated.fabric api_test_on_fabric_emulated ENGINE Gpu NODES 2x2 CASES ${cases} Processes.
                      ENVIRONMENT ${on_fabric} ${emulated} EPCCL_TEST_GPUDIRECT=1 THROUGH ${through_fabric})
  epccl_test_on_nodes(host emulated.failures api_test_emulated ENGINE Gpu NODES 2x2
                      CASES Waiting.Abort Waiting.APeersAbort Death. Masking.Survivors
                      ENVIRONMENT ${emulated} EPCCL_LINK_RING_BYTES=256K)
endif()
