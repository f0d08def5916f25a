# libepccl.so: all of src/api, with whatever it uses from the folders below it.

epccl_add_shared_library(epccl EXPORTS cmake/libepccl.map SOURCES "${EPCCL_EMPTY_SOURCE}"
                         LINK "$<LINK_LIBRARY:WHOLE_ARCHIVE,epccl_api>" epccl::cudart)
set_target_properties(epccl PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(epccl INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(epccl INTERFACE "$<BUILD_INTERFACE:epccl::nccl_headers;epccl::cuda_headers>")

# The version script alone decides what is exported from here.
set_target_properties(epccl_api PROPERTIES CXX_VISIBILITY_PRESET default)
