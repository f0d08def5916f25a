# find_package(epccl) defines epccl::epccl. It brings the headers of NCCL and CUDA, which epccl.h includes, and
# links neither. CUDAToolkit_ROOT and NCCL_HOME say where they are.

include(CMakeFindDependencyMacro)
find_dependency(CUDAToolkit)

find_path(EPCCL_NCCL_INCLUDE_DIR nccl.h HINTS "${NCCL_HOME}/include" "$ENV{NCCL_HOME}/include" ${CUDAToolkit_INCLUDE_DIRS})
if(NOT EPCCL_NCCL_INCLUDE_DIR)
  set(epccl_FOUND FALSE)
  set(epccl_NOT_FOUND_MESSAGE "epccl.h needs <nccl.h>, which was not found. Set NCCL_HOME.")
  return()
endif()

if(NOT TARGET epccl::epccl)
  include("${CMAKE_CURRENT_LIST_DIR}/epccl-targets.cmake")
  set_property(TARGET epccl::epccl APPEND PROPERTY INTERFACE_INCLUDE_DIRECTORIES
               "${EPCCL_NCCL_INCLUDE_DIR}" ${CUDAToolkit_INCLUDE_DIRS})
endif()
