epccl_add_test(gpu_test LABEL gpu SOURCES engine_test.cc LINK epccl_gpu)
