# The target epccl-python leaves the packages epccl and deep_ep importable from python/ in the build folder.
# A wheel holds the install component `python` and the sources of epccl.

find_program(Python_EXECUTABLE python3 HINTS "${EPCCL_DEPS}/python/bin")
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(Python_FOUND)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_folder
                  OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET PATHS "${nanobind_folder}" NO_DEFAULT_PATH)
endif()
if(NOT nanobind_FOUND)
  if(NOT Python_Interpreter_FOUND)
    set(cause "there is no Python 3.10 or later")
  elseif(NOT Python_FOUND)
    set(cause "the headers of ${Python_EXECUTABLE} were not found")
  else()
    set(cause "${Python_EXECUTABLE} has no nanobind")
  endif()
  if(SKBUILD)
    message(FATAL_ERROR "The package cannot be built: ${cause}.")
  endif()
  epccl_leave_out(python "The Python package is left out: ${cause}. `make setup test` installs what it needs."
                  -DEPCCL_BUILD_PYTHON=OFF)
  return()
endif()

set(packages "${PROJECT_BINARY_DIR}/python")

# The library is linked in and hidden, so the module is one file and cannot clash with a libepccl.so.
nanobind_add_module(epccl_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
                    arguments.cc combine.cc comm.cc dispatch.cc id_counts.cc interrupt.cc module.cc
                    pool.cc replicas.cc routing.cc transfer.cc)
target_link_libraries(epccl_native PRIVATE epccl_api epccl::cudart)
target_link_options(epccl_native PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(epccl_native PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY "${packages}/epccl")
install(TARGETS epccl_native LIBRARY DESTINATION epccl COMPONENT python EXCLUDE_FROM_ALL)

foreach(root "${CMAKE_CURRENT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/pkg/deep_ep")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${root}" "${root}/*.py" "${root}/*.pyi" "${root}/py.typed")
  foreach(source IN LISTS sources)
    add_custom_command(OUTPUT "${packages}/${source}" DEPENDS "${root}/${source}" COMMENT ""
                       COMMAND "${CMAKE_COMMAND}" -E copy "${root}/${source}" "${packages}/${source}")
    list(APPEND copies "${packages}/${source}")
  endforeach()
endforeach()
add_custom_target(epccl-python ALL DEPENDS epccl_native ${copies})
