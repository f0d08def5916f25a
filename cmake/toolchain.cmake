# Choices that must be made before project() looks for compilers.

if(CMAKE_BINARY_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  message(FATAL_ERROR "Building here would overwrite the Makefile. Remove CMakeCache.txt and CMakeFiles, and run `make`.")
endif()

# Release is optimised and has no debug information.
set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug")

# Machine code for each architecture, and PTX for the newest so that later GPUs run it too.
set(EPCCL_CUDA_ARCHS "80 89 90 100 120" CACHE STRING "GPU architectures to compile for, oldest first")
string(REGEX MATCHALL "[^ ,;]+" archs "${EPCCL_CUDA_ARCHS}")
list(JOIN archs " " spaced)
if(NOT "${spaced} " MATCHES "^((native|[89][0-9]|[1-9][0-9][0-9])[af]?(-real|-virtual)? )+$")
  message(FATAL_ERROR "CUDA_ARCHS is '${EPCCL_CUDA_ARCHS}'. Give numbers from 80 on, as in '80 90 100'.")
endif()
list(POP_BACK archs newest)
list(TRANSFORM archs APPEND -real)
set(CMAKE_CUDA_ARCHITECTURES ${archs} ${newest})

# Header-only dependencies, and CUDA where the machine has no toolkit, are staged here by tools/setup.
set(EPCCL_DEPS "${CMAKE_CURRENT_SOURCE_DIR}/deps" CACHE PATH "Folder of staged dependencies")
if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(EPCCL_NVCC nvcc HINTS "${EPCCL_DEPS}/cuda/bin" "$ENV{CUDA_HOME}/bin" PATHS /usr/local/cuda/bin)
  if(NOT EPCCL_NVCC)
    message(FATAL_ERROR "No CUDA compiler (nvcc) found. Run `make setup`, or set CUDA_HOME.")
  endif()
  set(CMAKE_CUDA_COMPILER "${EPCCL_NVCC}")
endif()

# Paths are hashed relative to the checkout, so that all checkouts share one cache.
option(EPCCL_CCACHE "Use ccache if it is installed" ON)
find_program(EPCCL_CCACHE_PROGRAM ccache)
if(EPCCL_CCACHE AND EPCCL_CCACHE_PROGRAM)
  foreach(language C CXX CUDA)
    set(CMAKE_${language}_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${CMAKE_CURRENT_SOURCE_DIR}" CCACHE_NOHASHDIR=1
                                            CCACHE_SLOPPINESS=pch_defines,time_macros "${EPCCL_CCACHE_PROGRAM}")
  endforeach()
endif()
