# The same program over a library that misbehaves on request.
add_executable(faulty_perf faults.cc "${PROJECT_SOURCE_DIR}/tools/perf/main.cc")
target_link_libraries(faulty_perf PRIVATE epccl_perf)
target_link_options(faulty_perf PRIVATE
  LINKER:--wrap=epcclDispatch,--wrap=epcclCombine,--wrap=epcclAllToAllv,--wrap=epcclCommGetAsyncError
  LINKER:--wrap=epcclCommGetStats,--wrap=epcclBalance,--wrap=epcclCopyToReplicas,--wrap=epcclAddFromReplicas)
set_target_properties(faulty_perf PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

epccl_add_test(perf_test LABEL host FILTER "-Gpu*" SOURCES perf_test.cc
               LINK epccl_test_support epccl_perf epccl::json)
epccl_register_tests(perf_test LABEL gpu FILTER "Gpu*")
add_dependencies(perf_test epccl-perf faulty_perf)
