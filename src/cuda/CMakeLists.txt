# The host side stands alone, so that tests/emulator can link it to other kernels and another runtime.
add_library(epccl_cuda_host OBJECT call_chain.cc check.cc context.cc device.cc driver.cc engine.cc memory.cc)
target_link_libraries(epccl_cuda_host PRIVATE epccl_headers)

epccl_add_library(epccl_cuda SOURCES kernels/kernels.cu $<TARGET_OBJECTS:epccl_cuda_host> LINK epccl_protocol epccl::cudart)
