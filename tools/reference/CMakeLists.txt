epccl_add_library(epccl_reference SOURCES arithmetic.cc balancing.cc numbers.cc quantizing.cc routing.cc workload.cc)
# Plain loops over a row, which the compiler vectorises once it may evaluate both arms of a choice.
target_compile_options(epccl_reference PRIVATE -O3 -fno-trapping-math)
