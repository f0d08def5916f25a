add_executable(soak_test episode.cc main.cc worker.cc)
add_executable(churn_test churn_main.cc churn_worker.cc echo.cc)
foreach(program soak_test churn_test)
  epccl_add_include_roots(${program} PRIVATE)
  epccl_use_precompiled_headers(${program})
  target_link_libraries(${program} PRIVATE epccl_test_support epccl_base epccl epccl::cudart)
  target_compile_options(${program} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0;-UNDEBUG>")
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
endforeach()
if(COMMAND epccl_add_emulated)
  epccl_add_emulated(churn_test_emulated churn_test)
  set_target_properties(churn_test_emulated PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

# A short run, which leaves the promises of 1 s and 2 s to `make soak`, since a busy machine may not keep them.
set(length --steps 300 --kills 6 --aborts 3 --episodes 12)
if(EPCCL_SANITIZE)
  set(length --steps 30 --kills 2 --aborts 1 --episodes 4)
endif()
add_test(NAME host.soak COMMAND soak_test ${length} --notice 30)
set_tests_properties(host.soak PROPERTIES LABELS host TIMEOUT 200)

# Each kind of event once, but for a kill in an admission. The promises of two time-outs and 2 s are left to a full run.
if(NOT EPCCL_SANITIZE)
  add_test(NAME host.soak.churn COMMAND "${PROJECT_SOURCE_DIR}/tests/api/in_two_namespaces" $<TARGET_FILE:churn_test>
                                        --events 15 --job-events 14 --timeout-ms 1000 --slack-ms 30000)
  set_tests_properties(host.soak.churn PROPERTIES LABELS host TIMEOUT 200 SKIP_RETURN_CODE 77)
endif()
