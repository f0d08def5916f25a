# The host side stands alone, so that tests/emulator can link it to other kernels and another runtime.
add_library(epccl_gpu_host OBJECT engine.cc runtime/call_chain.cc runtime/check.cc runtime/context.cc runtime/device.cc
                                  runtime/driver.cc runtime/memory.cc)
target_link_libraries(epccl_gpu_host PRIVATE epccl_headers)

epccl_add_library(epccl_gpu SOURCES kernels.cu $<TARGET_OBJECTS:epccl_gpu_host> LINK epccl_protocol epccl::cudart)
