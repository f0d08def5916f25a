# Runs the GPU engine, kernels included, on the CPU. README.md says how, and what it cannot show.
# Sanitizers do not follow its fibers, and the imitated link delay needs a GPU's clock.
if(EPCCL_SANITIZE OR EPCCL_LINK_DELAY_NS)
  return()
elseif(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_test(NAME host.emulated COMMAND sh -c [["$0" emulator "it needs x86-64" && exit 77]]
                                      "${PROJECT_BINARY_DIR}/tests/allowed-skips")
  set_tests_properties(host.emulated PROPERTIES LABELS host SKIP_RETURN_CODE 77)
  return()
endif()

# The kernels and a CUDA runtime. It is shared, so that after a change to a kernel nothing else need be built.
get_property(kernels GLOBAL PROPERTY EPCCL_KERNELS)
add_library(epccl_emulator SHARED devices.cc effects.cc fiber.cc grid.cc memory.cc report.cc streams.cc ${kernels}
                                  "${PROJECT_SOURCE_DIR}/src/gpu/launch/choice.cc"
                                  "${PROJECT_SOURCE_DIR}/src/gpu/runtime/check.cc")
set_target_properties(epccl_emulator PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(epccl_emulator BEFORE PUBLIC include ..)
target_compile_options(epccl_emulator PRIVATE -O2 -g1 -ftls-model=initial-exec -fno-semantic-interposition)
target_link_libraries(epccl_emulator PRIVATE epccl_base epccl_protocol PUBLIC epccl_headers)
set(undefined -fsanitize=alignment,bounds,integer-divide-by-zero,shift-exponent,signed-integer-overflow)
target_link_options(epccl_emulator PRIVATE ${undefined} LINKER:-z,defs)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "${undefined};-fno-sanitize-recover=all;-fno-strict-aliasing;-Wno-unknown-pragmas;-include;emulator/builtins.h")

# A program that is linked to it finds it in place of the real NVML.
add_library(emulated_nvml SHARED nvml.cc)
set_target_properties(emulated_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1 CXX_VISIBILITY_PRESET default
                                               LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")

# epccl_add_emulated(<name> <program>) links a program's objects again, with the emulator first, so
# that the linker takes nothing from the CUDA runtime or from what nvcc compiled.
function(epccl_add_emulated name program)
  add_executable(${name} $<TARGET_OBJECTS:${program}>)
  get_target_property(libraries ${program} LINK_LIBRARIES)
  list(TRANSFORM libraries REPLACE "^epccl$" epccl_api)
  target_link_libraries(${name} PRIVATE epccl_emulator emulated_nvml ${libraries})
  target_link_options(${name} PRIVATE LINKER:--no-as-needed) # or it is dropped before the archives need it
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
endfunction()

epccl_add_test(emulator_test LABEL host SOURCES emulator_test.cc LINK epccl_emulator)
target_compile_options(emulator_test PRIVATE -g1)

# With EPCCL_TEST_REQUIRE_GPU, a program that got the real runtime after all fails, rather than skips.
epccl_add_emulated(gpu_test_emulated gpu_test)
epccl_register_tests(gpu_test_emulated LABEL host ENVIRONMENT EPCCL_TEST_REQUIRE_GPU=1 EPCCL_TEST_EMULATED_GPUS=2)

# These need a real GPU, or take as long as all the others together.
set(left_out Huge.* Layer.* Split.WhatExceedsTheCapacity* Graphs.QueuedReplays* Waiting.ACallTimesOutInTheMiddle*
             Sizes.FarMoreTokens* BlockingLaunches.* Push.ARowOfLongAgo*)
set(read_the_log Runtime.TraceNames* Runtime.WithoutPeerAccess*)
set(many_ranks ManyRanks.* Crowd.* Property.ThirtyFive*)
list(APPEND left_out Machines.* Racks.* ${many_ranks} ${read_the_log})
list(JOIN left_out ":Gpu/" left_out)
epccl_add_emulated(api_test_emulated api_test)
target_sources(api_test_emulated PRIVATE kernel_log.cc late_writer_test.cc peer_access_test.cc)
set(environment EPCCL_TEST_REQUIRE_GPU=1 EPCCL_TEST_SMALL=1 EPCCL_TEST_TIMEOUT=50)
set(kernel_log "${CMAKE_CURRENT_BINARY_DIR}/kernel-log")
epccl_register_tests(api_test_emulated LABEL host FILTER "Gpu/*-Gpu/${left_out}"
                     ENVIRONMENT ${environment} "EPCCL_TEST_KERNEL_LOG=${kernel_log}"
                     PROPERTIES FIXTURES_REQUIRED empty_kernel_log FIXTURES_SETUP kernel_log)

# Those cases must between them run every row of gpu/launch/kernel_table.h.
add_test(NAME host.emulated.EmptyKernelLog COMMAND "${CMAKE_COMMAND}" -E rm -rf "${kernel_log}")
set_tests_properties(host.emulated.EmptyKernelLog PROPERTIES LABELS host FIXTURES_SETUP empty_kernel_log)
add_test(NAME host.emulated.EveryKernelHasRun COMMAND api_test_emulated --gtest_filter=KernelLog.*)
set_tests_properties(host.emulated.EveryKernelHasRun PROPERTIES LABELS host FIXTURES_REQUIRED kernel_log
                     ENVIRONMENT "EPCCL_TEST_KERNEL_LOG=${kernel_log}")
list(JOIN read_the_log ":Gpu/" read_the_log)
add_test(NAME host.emulated.Log COMMAND api_test_emulated --gtest_filter=Gpu/${read_the_log})
set_tests_properties(host.emulated.Log PROPERTIES LABELS host TIMEOUT 120 ENVIRONMENT "${environment}")

# Other machines than ours. Ranks that NVLink joins share no Unix socket and no host memory.
set(four_gpus ${environment} EPCCL_TEST_EMULATED_GPUS=4 EPCCL_TEST_GPUS=4)
add_test(NAME host.emulated.Machines COMMAND api_test_emulated --gtest_filter=Gpu/Machines.*)
set_tests_properties(host.emulated.Machines PROPERTIES LABELS host TIMEOUT 200 ENVIRONMENT "${four_gpus}")
epccl_test_on_nodes(host emulated.nvlink api_test_emulated ENGINE Gpu NODES 1
                    CASES Waiting.Abort Waiting.APeersAbort Death. Masking.Survivors SharedMemory. Processes.
                    ENVIRONMENT ${four_gpus} EPCCL_TEST_EMULATED_CLIQUE=4 EPCCL_MNNVL_ENABLE=1)
epccl_test_on_nodes(host emulated.nvlink.namespaces api_test_emulated ENGINE Gpu NODES 1 CASES Racks.
                    ENVIRONMENT ${four_gpus} THROUGH "${PROJECT_SOURCE_DIR}/tests/api/in_two_namespaces")

# Up to 72 ranks, on nine GPUs. Their threads would starve other tests.
list(JOIN many_ranks ":Gpu/" many_ranks)
add_test(NAME host.emulated.ManyRanks COMMAND api_test_emulated "--gtest_filter=Gpu/${many_ranks}")
set(environment EPCCL_TEST_REQUIRE_GPU=1 EPCCL_TEST_SMALL=1 EPCCL_TEST_TIMEOUT=200 EPCCL_TEST_STALL_SECONDS=100
                EPCCL_TEST_EMULATED_GPUS=9 EPCCL_TEST_GPUS=9 EPCCL_TEST_CASES=6)
set_tests_properties(host.emulated.ManyRanks PROPERTIES LABELS host TIMEOUT 600 RUN_SERIAL ON ENVIRONMENT "${environment}")

# A relay, a lone rank and direct routing. The cases of Nodes above bring their own.
epccl_test_on_nodes(host emulated api_test_emulated ENGINE Gpu NODES 2+1 CASES Property.RingsOfOneRecord
                    ENVIRONMENT EPCCL_TEST_REQUIRE_GPU=1 EPCCL_TEST_SMALL=1 EPCCL_TEST_TIMEOUT=50)
epccl_test_on_nodes(host emulated.direct api_test_emulated ENGINE Gpu NODES 2+1 CASES Decode.Staged Decode.SomeRanks TokenWeights.
                    ENVIRONMENT EPCCL_TEST_REQUIRE_GPU=1 EPCCL_TEST_SMALL=1 EPCCL_TEST_TIMEOUT=50 EPCCL_TEST_DIRECT=1
                    EPCCL_LINK_RING_BYTES=64K)
