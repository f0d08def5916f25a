# A program that links it also links libepccl and a CUDA runtime.
epccl_add_library(epccl_test_support
  SOURCES all_to_all.cc balancing.cc block.cc combine.cc cuda_engine.cc dispatch.cc host_engine.cc nodes.cc
          random_step.cc rank.cc require.cc row_writer.cc step.cc world.cc
  LINK epccl_reference GTest::gtest)
target_compile_options(epccl_test_support PRIVATE -O1)
set_source_files_properties(combine.cc host_engine.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
