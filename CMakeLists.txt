cmake_minimum_required(VERSION 3.24)

include(cmake/toolchain.cmake)
project(epccl VERSION 0.2.0 DESCRIPTION "Expert-Parallel Collective Communication Library" LANGUAGES C CXX CUDA)

option(EPCCL_BUILD_TOOLS "Build the command-line tools" ON)
option(EPCCL_BUILD_TESTS "Build the tests" ON)
option(EPCCL_PRECOMPILE "Precompile third-party headers" ON)
option(EPCCL_BUILD_PYTHON "Build the Python package, where Python and nanobind are found" ON)
option(EPCCL_BUILD_LIBFABRIC "Build the transport for EFA and Slingshot" ON)
option(EPCCL_WERROR "Treat compiler warnings as errors" OFF)
set(EPCCL_SANITIZE "" CACHE STRING "Sanitizers for host code, as -fsanitize= takes them")
set(EPCCL_LINK_DELAY_NS 0 CACHE STRING "Benchmark build: delay every flag, credit and peer load by this much")

include(GNUInstallDirs)
include(cmake/options.cmake)
include(cmake/parts.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

epccl_add_folders(src/base src/net src/protocol src/proxy src/cpu src/gpu src/status src/bootstrap src/memory
                  src/health src/topology src/nccl src/comm src/api plugin)
include(cmake/library.cmake)
include(cmake/install.cmake)
if(EPCCL_SANITIZE)
  target_compile_options(epccl_cpu PRIVATE -O1)
endif()

if(EPCCL_BUILD_PYTHON AND NOT EPCCL_SANITIZE)
  epccl_add_folders(src/python)
endif()
if(EPCCL_BUILD_TOOLS OR EPCCL_BUILD_TESTS)
  epccl_add_folders(tools/*)
endif()
if(EPCCL_BUILD_TESTS)
  enable_testing()
  epccl_add_folders(tests/gpu tests/*) # the emulator links that folder's program again
endif()

if(EPCCL_PRECOMPILE)
  epccl_use_precompiled_headers(epccl_gpu_host)
  include(cmake/precompiled.cmake)
endif()
