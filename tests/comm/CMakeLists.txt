add_library(fake_nccl SHARED fake_nccl.cc)
target_link_libraries(fake_nccl PRIVATE epccl_headers)
epccl_add_include_roots(fake_nccl PRIVATE)
set_target_properties(fake_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2 CXX_VISIBILITY_PRESET default
                                           LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/fake-nccl")

add_library(fatal_driver SHARED fatal_driver.c)
set_target_properties(fatal_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                                              LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/fatal-driver")

epccl_add_library(epccl_nccl_support SOURCES nccl_support.cc LINK epccl_test_support epccl_base)

epccl_add_test(comm_test LABEL host
  SOURCES creation_test.cc departure_test.cc host_counts_test.cc nvtx_test.cc reuse_test.cc sharing_test.cc
  LINK epccl_nccl_support epccl_test_support epccl_api)
add_dependencies(comm_test fake_nccl fatal_driver)

# A program of its own, because a process can hold only one libnccl.so.2.
epccl_add_test(nccl_test LABEL gpu SOURCES real_nccl_test.cc LINK epccl_nccl_support epccl epccl::cudart)
target_compile_definitions(nccl_test PRIVATE EPCCL_NCCL_LIBRARY="${EPCCL_NCCL_LIBRARY}")

if(TARGET moe_step AND NOT EPCCL_SANITIZE)
  set(includes "$<TARGET_PROPERTY:epccl::nccl_headers,INTERFACE_INCLUDE_DIRECTORIES>"
               ${CUDAToolkit_INCLUDE_DIRS} ${MPI_C_INCLUDE_DIRS})
  list(TRANSFORM includes PREPEND -isystem)
  add_test(NAME host.example.CompilesAgainstTheInstalledLibrary
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/example_test" "${PROJECT_BINARY_DIR}"
                   "${PROJECT_SOURCE_DIR}/tools/examples/moe_step.c" "${CMAKE_C_COMPILER}" "${CMAKE_CXX_COMPILER}"
                   ${includes} "${EPCCL_NCCL_LIBRARY}" ${MPI_C_LIBRARIES} $<TARGET_FILE:CUDA::cudart_static>
                   -ldl -lpthread -lrt)
  set_tests_properties(host.example.CompilesAgainstTheInstalledLibrary PROPERTIES LABELS host TIMEOUT 120)
endif()
