epccl_add_test(api_test LABEL host FILTER "Cpu/*"
  SOURCES smoke_test.cc property_test.cc routing_test.cc ordering_test.cc all_to_all_test.cc graph_test.cc
          argument_test.cc failure_test.cc lifecycle_test.cc size_test.cc layer_test.cc masking_test.cc runtime_test.cc
          network_test.cc many_ranks_test.cc id_counts_test.cc push_test.cc zero_copy_test.cc balancing_test.cc
          replica_transfer_test.cc formats_test.cc counters_test.cc
  LINK epccl_test_support epccl epccl::cudart)

# Starting CUDA takes a second, so the GPU cases share two processes.
add_test(NAME gpu.api.smoke COMMAND api_test --gtest_filter=Gpu/Smoke.* --gtest_fail_fast)
add_test(NAME gpu.api COMMAND api_test --gtest_filter=Gpu/*-Gpu/Smoke.*)
set_tests_properties(gpu.api.smoke gpu.api PROPERTIES LABELS gpu TIMEOUT 300 SKIP_RETURN_CODE 77)

add_test(NAME host.api.AStaleFilterFails
         COMMAND "${PROJECT_SOURCE_DIR}/tests/scripts/scripts_test" stale_filter $<TARGET_FILE:api_test>)
set_tests_properties(host.api.AStaleFilterFails PROPERTIES LABELS host TIMEOUT 60)

include(nodes.cmake)
