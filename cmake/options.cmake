# Languages, output folders and the compiler options that every target shares.

if(CMAKE_VERSION VERSION_LESS 3.25.2) # these do not know that nvcc takes C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
endif()
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A build folder works wherever it is copied, and so does an installed tree.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
file(RELATIVE_PATH EPCCL_BIN_TO_LIB "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
# Tools have one path for both, because CMake pads a path that it must rewrite with the current directory.
set(EPCCL_TOOL_RPATH "$ORIGIN/${EPCCL_BIN_TO_LIB}" "$ORIGIN/../lib")

# Designated initialisers may leave members at their defaults.
set(host_warnings -Wall -Wextra -Wno-missing-field-initializers)
list(JOIN host_warnings "," nvcc_host_warnings)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:C,CXX>:${host_warnings}>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=${nvcc_host_warnings};--expt-relaxed-constexpr>")

# Both engines must round exactly as documented, so the host compiler may not fuse a multiply and an add.
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffp-contract=off>")

# Programs are compiled as libraries are, so that they can share precompiled headers.
set(CMAKE_CXX_COMPILE_OPTIONS_PIE ${CMAKE_CXX_COMPILE_OPTIONS_PIC})

if(EPCCL_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Werror>")
  if(NOT EPCCL_SANITIZE) # GCC warns falsely about instrumented code
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Werror>"
                        "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wunused-const-variable=1>")
  endif()
endif()

# Optimising instrumented code takes longer than running it, except in the CPU engine's loops.
if(EPCCL_SANITIZE)
  set(sanitize -fsanitize=${EPCCL_SANITIZE} -fno-sanitize-recover=all -O0 -g1)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${sanitize}>")
  add_link_options(-fsanitize=${EPCCL_SANITIZE})

  # Each target is compiled as one file, which instantiates and instruments the templates once.
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>")
endif()
