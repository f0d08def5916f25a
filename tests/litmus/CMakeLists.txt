add_library(litmus_kernels STATIC EXCLUDE_FROM_ALL kernels.cu)
target_link_libraries(litmus_kernels PRIVATE epccl_gpu)
epccl_add_include_roots(litmus_kernels PRIVATE)
epccl_add_test(litmus_test LABEL gpu SOURCES litmus_test.cc LINK litmus_kernels epccl_test_support epccl_api)

# On the verbs stand-in, which hides what it writes to a GPU. That shows unless the endpoint flushes.
set(on_fabric "${PROJECT_SOURCE_DIR}/tests/net/on_fabric" --preload "${PROJECT_BINARY_DIR}/tests/fake-verbs")
add_test(NAME gpu.litmus.fabric COMMAND ${on_fabric} $<TARGET_FILE:litmus_test> --gtest_filter=*ANicMoves*)
set_tests_properties(gpu.litmus.fabric PROPERTIES LABELS gpu TIMEOUT 120 SKIP_RETURN_CODE 77
                     ENVIRONMENT "EPCCL_TEST_HIDE_WRITES=1;EPCCL_FORCE_FLUSH=1")

if(COMMAND epccl_add_emulated)
  file(CONFIGURE OUTPUT kernels.cc CONTENT "#include \"emulator/builtins.h\"\n#include \"litmus/kernels.cu\"\n")
  epccl_add_emulated(litmus_test_emulated litmus_test)
  target_sources(litmus_test_emulated PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/kernels.cc" $<TARGET_OBJECTS:worst_fabric>)
  target_compile_options(litmus_test_emulated PRIVATE -O0 -Wno-unknown-pragmas)
  target_link_libraries(litmus_test_emulated PRIVATE fake_verbs)
  add_test(NAME host.emulated.Litmus COMMAND litmus_test_emulated)
  set_tests_properties(host.emulated.Litmus PROPERTIES LABELS host TIMEOUT 200 ENVIRONMENT
    "EPCCL_TEST_REQUIRE_GPU=1;EPCCL_TEST_SMALL=1;EPCCL_TEST_EMULATED_GPUS=2;EPCCL_TEST_GPUS=2;EPCCL_TRANSPORT=verbs")
  set_property(TEST host.emulated.Litmus APPEND PROPERTY ENVIRONMENT EPCCL_TEST_HIDE_WRITES=1)
endif()
