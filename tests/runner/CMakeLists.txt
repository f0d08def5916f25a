# The main() of every GoogleTest program.
epccl_add_library(epccl_test_main SOURCES main.cc LINK GTest::gtest)
target_compile_options(epccl_test_main PRIVATE -O0 -UNDEBUG)

# Copied beside the programs, so that the build folder can be moved.
configure_file(allowed-skips "${PROJECT_BINARY_DIR}/tests/allowed-skips" COPYONLY)

add_executable(skipping_cases skipping_cases.cc)
target_link_libraries(skipping_cases PRIVATE epccl_test_main)
target_compile_options(skipping_cases PRIVATE -O0)
set_target_properties(skipping_cases PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
