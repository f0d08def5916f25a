epccl_add_test(health_test LABEL host SOURCES gossip_test.cc judge_test.cc LINK epccl_health)

epccl_add_test(recovery_test LABEL host FILTER "Cpu/*" SOURCES membership_test.cc suspension_test.cc
               LINK epccl_test_support epccl epccl::cudart)
add_test(NAME gpu.recovery COMMAND recovery_test --gtest_filter=Gpu/*)
set_tests_properties(gpu.recovery PROPERTIES LABELS gpu TIMEOUT 300 SKIP_RETURN_CODE 77)

set(across Membership.ARankThatHangs Membership.RanksAreAdded Suspension.MemoryGoes)
epccl_test_on_nodes(host recovery recovery_test ENGINE Cpu NODES 2+1 CASES ${across} Membership.ATimeOut
                    ENVIRONMENT EPCCL_LINK_RING_BYTES=1)
epccl_test_on_nodes(gpu recovery recovery_test ENGINE Gpu NODES 2+1 CASES ${across} Suspension.AGraph)
if(NOT EPCCL_SANITIZE)
  epccl_test_on_nodes(host recovery.fabric recovery_test ENGINE Cpu NODES 2+1 CASES ${across} Membership.ATimeOut
                      ENVIRONMENT EPCCL_LINK_RING_BYTES=1 THROUGH "${PROJECT_SOURCE_DIR}/tests/net/on_fabric;--preload;${PROJECT_BINARY_DIR}/tests/fake-verbs")
endif()

add_test(NAME gpu.example.serve_on COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/serve_on_a_gpu" $<TARGET_FILE:serve_on>)
set_tests_properties(gpu.example.serve_on PROPERTIES LABELS gpu TIMEOUT 120 SKIP_RETURN_CODE 77
                     ENVIRONMENT EPCCL_SOCKET_IFNAME=lo)

if(COMMAND epccl_add_emulated)
  epccl_add_emulated(serve_on_emulated serve_on)
  add_test(NAME host.emulated.serve_on COMMAND serve_on_emulated)
  set_tests_properties(host.emulated.serve_on PROPERTIES LABELS host TIMEOUT 120 ENVIRONMENT EPCCL_SOCKET_IFNAME=lo)

  epccl_add_emulated(recovery_test_emulated recovery_test)
  set(environment EPCCL_TEST_REQUIRE_GPU=1 EPCCL_TEST_SMALL=1 EPCCL_TEST_TIMEOUT=50)
  epccl_register_tests(recovery_test_emulated LABEL host FILTER "Gpu/*" ENVIRONMENT ${environment})
  epccl_test_on_nodes(host emulated.recovery recovery_test_emulated ENGINE Gpu NODES 2+1
                      CASES Membership.RanksAreAdded Suspension.MemoryGoes Suspension.AGraph ENVIRONMENT ${environment})
  epccl_test_on_nodes(host emulated.recovery.nvlink recovery_test_emulated ENGINE Gpu NODES 1 CASES Membership.RanksAreAdded
                      ENVIRONMENT ${environment} EPCCL_TEST_EMULATED_GPUS=3 EPCCL_TEST_GPUS=3 EPCCL_TEST_EMULATED_CLIQUE=3
                                  EPCCL_MNNVL_ENABLE=1)
endif()

add_executable(recovery_bench bench.cc)
target_link_libraries(recovery_bench PRIVATE epccl_test_support epccl_test_main epccl_base epccl epccl::cudart)
epccl_add_include_roots(recovery_bench PRIVATE)
set_target_properties(recovery_bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
