# Brings its own main(). A program that links it also links libepccl and a CUDA runtime.
epccl_add_library(epccl_test_support
  SOURCES all_to_all.cc block.cc combine.cc cuda_engine.cc dispatch.cc host_engine.cc main.cc nodes.cc
          random_step.cc rank.cc require.cc step.cc world.cc
  LINK epccl_reference GTest::gtest)
# Or GoogleTest's main() would win in a program that links this through another library.
set_target_properties(epccl_test_support PROPERTIES INTERFACE_LINK_LIBRARIES_DIRECT_EXCLUDE GTest::gtest_main)
target_compile_options(epccl_test_support PRIVATE -O1)
set_source_files_properties(combine.cc host_engine.cc main.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
