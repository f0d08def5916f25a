# A toolchain file for 64-bit Arm servers, such as Grace, from x86-64. `tools/setup test-aarch64` stages what it names.

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES EPCCL_DEPS)
set(staged "${EPCCL_DEPS}/aarch64")
set(staged_libraries "${staged}/usr/lib/aarch64-linux-gnu:${staged}/lib/aarch64-linux-gnu")

set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CUDA_HOST_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CUDA_COMPILER "${staged}/cuda/bin/nvcc")

set(CMAKE_PREFIX_PATH "${staged}/usr" /usr/aarch64-linux-gnu)
set(CMAKE_CXX_STANDARD_INCLUDE_DIRECTORIES "${staged}/usr/include/aarch64-linux-gnu") # hwloc's configuration
set(CMAKE_EXE_LINKER_FLAGS_INIT "-Wl,-rpath-link,${staged_libraries}")
set(EPCCL_NCCL_LIBRARY "" CACHE FILEPATH "None, since this machine's is for x86-64")

find_program(EPCCL_QEMU qemu-aarch64 REQUIRED)
set(CMAKE_CROSSCOMPILING_EMULATOR "${EPCCL_QEMU}" -L /usr/aarch64-linux-gnu -E "LD_LIBRARY_PATH=${staged_libraries}")
