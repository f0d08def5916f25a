add_executable(soak_test episode.cc main.cc worker.cc)
epccl_add_include_roots(soak_test PRIVATE)
epccl_use_precompiled_headers(soak_test)
target_link_libraries(soak_test PRIVATE epccl_test_support epccl_base epccl epccl::cudart)
target_compile_options(soak_test PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0;-UNDEBUG>")
set_target_properties(soak_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

# A short run, which leaves the promise of 2 s to `make soak`, since a busy machine may not keep it.
set(length --steps 300 --kills 6 --episodes 9)
if(EPCCL_SANITIZE)
  set(length --steps 30 --kills 2 --episodes 3)
endif()
add_test(NAME host.soak COMMAND soak_test ${length} --notice 30)
set_tests_properties(host.soak PROPERTIES LABELS host TIMEOUT 200)
