# Finds what the build needs and downloads nothing. The CUDA driver, NCCL, libibverbs and libfabric are bound at
# run time, so only their headers are offered to the library.
#
#   epccl_headers       include/, src/, and the headers of CUDA, NCCL and fmt; every target has these
#   epccl::cudart       the static CUDA runtime
#   epccl::verbs        <infiniband/verbs.h>
#   epccl::fabric       <rdma/fabric.h>; absent if there is none
#   epccl::hwloc        hwloc, linked
#   epccl::cli11, epccl::json   for tools
#   epccl::nccl         libnccl, linked; for tests and examples only, and absent if there is no libnccl
#   MPI::MPI_C          for tools, where MPI_C_FOUND is true; the target exists even without MPI

find_package(Threads REQUIRED)
find_package(CUDAToolkit 12.8 REQUIRED)

# epccl_find_header(<target> <header> <package>) defines <target>, which provides <header>.
function(epccl_find_header target header package)
  string(MAKE_C_IDENTIFIER "${target}_include" folder)
  find_path(${folder} ${header} HINTS "${EPCCL_DEPS}/include" ${ARGN})
  if(NOT ${folder})
    message(FATAL_ERROR "<${header}> not found. Run `make setup`, or install ${package}.")
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE "${${folder}}")
endfunction()

epccl_find_header(epccl::fmt fmt/format.h libfmt-dev)
# Only fmt's headers are needed. Used as they are, they double the compile time of each file that formats, so
# the version that Debian 12 and Ubuntu 24.04 have gets its common part compiled once.
file(STRINGS "${epccl__fmt_include}/fmt/core.h" fmt_9 REGEX "^#define FMT_VERSION 90[0-9][0-9][0-9]$")
if(fmt_9)
  add_library(epccl_fmt STATIC cmake/fmt.cc)
  target_include_directories(epccl_fmt SYSTEM PRIVATE "${epccl__fmt_include}")
  target_link_libraries(epccl::fmt INTERFACE epccl_fmt)
else()
  target_compile_definitions(epccl::fmt INTERFACE FMT_HEADER_ONLY)
endif()

epccl_find_header(epccl::verbs infiniband/verbs.h libibverbs-dev)
find_path(epccl__fabric_include rdma/fabric.h HINTS "${EPCCL_DEPS}/include")
if(EPCCL_BUILD_LIBFABRIC AND epccl__fabric_include)
  epccl_find_header(epccl::fabric rdma/fabric.h libfabric-dev)
elseif(EPCCL_BUILD_LIBFABRIC)
  epccl_leave_out(libfabric "The transport for EFA and Slingshot is left out: <rdma/fabric.h> is missing. Run `make setup`, or install libfabric-dev."
                  -DEPCCL_BUILD_LIBFABRIC=OFF)
endif()
epccl_find_header(epccl::hwloc hwloc.h libhwloc-dev)
find_library(EPCCL_HWLOC_LIBRARY hwloc REQUIRED)
target_link_libraries(epccl::hwloc INTERFACE "${EPCCL_HWLOC_LIBRARY}")

set(nccl_roots "$ENV{NCCL_HOME}" "${EPCCL_DEPS}/nccl" "${CUDAToolkit_BIN_DIR}/..")
list(TRANSFORM nccl_roots APPEND /include OUTPUT_VARIABLE nccl_include_hints)
epccl_find_header(epccl::nccl_headers nccl.h libnccl-dev ${nccl_include_hints})
find_library(EPCCL_NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR HINTS ${nccl_roots} PATH_SUFFIXES lib lib64)
if(EPCCL_NCCL_LIBRARY)
  add_library(epccl::nccl INTERFACE IMPORTED)
  target_link_libraries(epccl::nccl INTERFACE epccl::nccl_headers "${EPCCL_NCCL_LIBRARY}")
endif()

add_library(epccl::cuda_headers INTERFACE IMPORTED)
target_include_directories(epccl::cuda_headers INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
# CUDA 13 moved libcu++ into a folder that only nvcc searches by itself.
find_path(EPCCL_CCCL_INCLUDE cuda/atomic PATHS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES cccl NO_DEFAULT_PATH REQUIRED)
target_include_directories(epccl::cuda_headers INTERFACE "${EPCCL_CCCL_INCLUDE}")
# What a script must give a compiler to read epccl.h.
set(EPCCL_HEADER_FLAGS "${epccl__nccl_headers_include}" ${CUDAToolkit_INCLUDE_DIRS})
list(TRANSFORM EPCCL_HEADER_FLAGS PREPEND -isystem)
add_library(epccl::cudart INTERFACE IMPORTED)
target_link_libraries(epccl::cudart INTERFACE CUDA::cudart_static)

if(EPCCL_BUILD_TOOLS OR EPCCL_BUILD_TESTS)
  epccl_find_header(epccl::cli11 CLI/CLI.hpp libcli11-dev)
  epccl_find_header(epccl::json nlohmann/json.hpp nlohmann-json3-dev)
  find_package(MPI COMPONENTS C)
  if(NOT MPI_C_FOUND AND NOT CMAKE_DISABLE_FIND_PACKAGE_MPI)
    epccl_leave_out(mpi "What uses MPI is left out: there is no working mpicc. `make setup test` installs one."
                    -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON)
  elseif(MPI_C_FOUND AND NOT EPCCL_NCCL_LIBRARY)
    epccl_leave_out(mpi "The MPI example is left out: there is no libnccl. Set NCCL_HOME, or run `tools/setup --cuda-wheels`."
                    -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON)
  endif()
endif()
if(EPCCL_BUILD_TESTS)
  find_package(GTest REQUIRED)
  include(GoogleTest)
endif()

add_library(epccl_headers INTERFACE)
target_include_directories(epccl_headers INTERFACE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(epccl_headers INTERFACE epccl::fmt epccl::nccl_headers epccl::cuda_headers Threads::Threads
                                              ${CMAKE_DL_LIBS})
target_compile_definitions(epccl_headers INTERFACE EPCCL_LINK_DELAY_NS=${EPCCL_LINK_DELAY_NS})
