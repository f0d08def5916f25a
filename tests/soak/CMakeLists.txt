add_executable(soak_test episode.cc main.cc worker.cc)
epccl_add_include_roots(soak_test PRIVATE)
epccl_use_precompiled_headers(soak_test)
target_link_libraries(soak_test PRIVATE epccl_test_support epccl_base epccl epccl::cudart)
target_compile_options(soak_test PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0;-UNDEBUG>")
set_target_properties(soak_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

# A short run, which leaves the promises of 1 s and 2 s to `make soak`, since a busy machine may not keep them.
set(length --steps 300 --kills 6 --aborts 3 --episodes 12)
if(EPCCL_SANITIZE)
  set(length --steps 30 --kills 2 --aborts 1 --episodes 4)
endif()
add_test(NAME host.soak COMMAND soak_test ${length} --notice 30)
set_tests_properties(host.soak PROPERTIES LABELS host TIMEOUT 200)
