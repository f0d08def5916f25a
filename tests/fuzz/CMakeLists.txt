# `make fuzz` builds this with clang and libFuzzer. In other builds it makes a short seeded pass.
add_executable(fuzz_test main.cc proxy.cc text.cc verbs.cc wire.cc)
target_link_libraries(fuzz_test PRIVATE fake_verbs epccl_health epccl_two_sided)
epccl_add_include_roots(fuzz_test PRIVATE)
set_target_properties(fuzz_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

if(EPCCL_SANITIZE MATCHES fuzzer)
  target_compile_definitions(fuzz_test PRIVATE EPCCL_LIBFUZZER)
  target_link_options(fuzz_test PRIVATE -fsanitize=fuzzer)
  return()
endif()

target_compile_options(fuzz_test PRIVATE -O0)
set_target_properties(fuzz_test PROPERTIES UNITY_BUILD ON)  # its files share most of their headers
foreach(target text wire proxy verbs)
  add_test(NAME host.fuzz.${target} COMMAND fuzz_test --target=${target})
  set_tests_properties(host.fuzz.${target} PROPERTIES LABELS host TIMEOUT 120)
endforeach()
