# The host side stands alone, so that tests/emulator can link it to other kernels and another runtime.
add_library(epccl_gpu_host OBJECT engine.cc kernels.cc launch/choice.cc runtime/call_chain.cc runtime/check.cc
                                  runtime/context.cc runtime/device.cc runtime/driver.cc runtime/memory.cc)
target_link_libraries(epccl_gpu_host PRIVATE epccl_headers)

set(kernels launch/loaded_code.cu launch/word_copy.cu
            one_shot/combine.cu one_shot/dispatch.cu pipelined/all_to_all.cu pipelined/combine.cu
            pipelined/dispatch.cu push/combine.cu push/dispatch.cu routing/balance.cu routing/id_counts.cu
            rows/replica_transfer.cu step/masks.cu zero_copy/combine.cu zero_copy/dispatch.cu)
list(TRANSFORM kernels PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
set_property(GLOBAL PROPERTY EPCCL_KERNELS ${kernels})

epccl_add_library(epccl_gpu SOURCES ${kernels} $<TARGET_OBJECTS:epccl_gpu_host> LINK epccl_protocol epccl::cudart)
set_target_properties(epccl_gpu PROPERTIES UNITY_BUILD OFF) # each algorithm is compiled alone
