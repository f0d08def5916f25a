epccl_add_test(gpu_test LABEL gpu SOURCES engine_test.cc LINK epccl_gpu)
epccl_add_test(choice_test LABEL host SOURCES choice_test.cc LINK epccl_gpu)
