epccl_add_library(epccl_nccl SOURCES borrowed.cc library.cc owned.cc vote.cc LINK epccl_bootstrap epccl_gpu epccl::cudart)
