# What a folder's own CMakeLists.txt calls. dependencies.cmake lists the third-party targets.
#
#   epccl_add_library(epccl_net SOURCES tcp/socket.cc ... LINK epccl_base epccl::verbs)
#       An internal static library. src/api's is epccl_api, from which library.cmake makes libepccl.so
#       (target `epccl`). Code under tools/ and tests/ also includes from those folders: "reference/routing.h".
#
#   epccl_add_shared_library(nccl-net-epccl EXPORTS exports.map SOURCES ... LINK epccl_net)
#       An installed library in lib/ that exports what the version script names.
#
#   epccl_add_tool(epccl-info SOURCES main.cc LINK epccl_net epccl::cli11)
#       An installed program in bin/.
#
#   epccl_add_test(net_test LABEL host SOURCES a_test.cc ... LINK epccl_net [FILTER ...] [ENVIRONMENT A=1 ...])
#       A GoogleTest program in tests/, with GoogleMock, and the main() of tests/runner. The label is
#       host, gpu or rdma. Each case has TIMEOUT seconds (default 120).
#
#   epccl_register_tests(net_test LABEL rdma FILTER "Verbs*" [ENVIRONMENT A=1 ...] [TIMEOUT 300] [PROPERTIES ...])
#       Runs the cases of a test program under a further label.

if(POLICY CMP0174)
  cmake_policy(SET CMP0174 NEW) # an empty argument after a keyword is meant
endif()

set(EPCCL_EMPTY_SOURCE "${PROJECT_BINARY_DIR}/empty.cc") # CMake wants a source in every library
file(CONFIGURE OUTPUT "${EPCCL_EMPTY_SOURCE}" CONTENT "")

add_custom_target(epccl-installed) # whatever is installed, and no test

# Offers a target to precompiled.cmake.
function(epccl_use_precompiled_headers target)
  set_property(GLOBAL APPEND PROPERTY EPCCL_TARGETS ${target})
endfunction()

# Adds each of the folders, or of the matches of a pattern, that has a CMakeLists.txt and has not been added yet.
function(epccl_add_folders)
  foreach(pattern IN LISTS ARGN)
    file(GLOB lists CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${pattern}/CMakeLists.txt")
    foreach(list IN LISTS lists)
      cmake_path(GET list PARENT_PATH folder)
      get_directory_property(added SUBDIRECTORIES)
      if(NOT folder IN_LIST added)
        add_subdirectory("${folder}")
      endif()
    endforeach()
  endforeach()
endfunction()

function(epccl_add_include_roots target scope)
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  if(folder MATCHES "^(tools|tests)/")
    target_include_directories(${target} ${scope} "${PROJECT_SOURCE_DIR}/tools")
  endif()
  if(folder MATCHES "^tests/")
    target_include_directories(${target} ${scope} "${PROJECT_SOURCE_DIR}/tests")
  endif()
endfunction()

function(epccl_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_library(${name} STATIC ${arg_SOURCES})
  epccl_use_precompiled_headers(${name})
  target_link_libraries(${name} PUBLIC ${arg_LINK} epccl_headers)
  epccl_add_include_roots(${name} PUBLIC)
endfunction()

function(epccl_add_shared_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "EXPORTS" "SOURCES;LINK")
  cmake_path(ABSOLUTE_PATH arg_EXPORTS)
  add_library(${name} SHARED ${arg_SOURCES})
  epccl_use_precompiled_headers(${name})
  target_link_libraries(${name} PRIVATE ${arg_LINK} epccl_headers)
  target_link_options(${name} PRIVATE "LINKER:--version-script=${arg_EXPORTS}" LINKER:--as-needed LINKER:-z,defs)
  set_target_properties(${name} PROPERTIES LINK_DEPENDS "${arg_EXPORTS}")
  add_dependencies(epccl-installed ${name})
  install(TARGETS ${name} EXPORT ${name} INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
endfunction()

function(epccl_add_tool name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LINK")
  add_executable(${name} ${arg_SOURCES})
  epccl_use_precompiled_headers(${name})
  target_link_libraries(${name} PRIVATE ${arg_LINK} epccl_headers)
  epccl_add_include_roots(${name} PRIVATE)
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "${EPCCL_TOOL_RPATH}" BUILD_WITH_INSTALL_RPATH ON)
  add_dependencies(epccl-installed ${name})
  install(TARGETS ${name})
endfunction()

function(epccl_register_tests program)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL;FILTER;TIMEOUT" "ENVIRONMENT;PROPERTIES")
  if(NOT arg_LABEL MATCHES "^(host|gpu|rdma)$")
    message(FATAL_ERROR "${program}: LABEL must be host, gpu or rdma, not '${arg_LABEL}'")
  endif()
  if(NOT arg_FILTER)
    set(arg_FILTER "*")
  endif()
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 120)
  endif()
  if(CMAKE_CROSSCOMPILING AND arg_LABEL STREQUAL host) # apart from the entries that are scripts
    set(arg_LABEL qemu)
  endif()
  set(properties LABELS ${arg_LABEL} TIMEOUT ${arg_TIMEOUT} ${arg_PROPERTIES})
  foreach(setting IN LISTS arg_ENVIRONMENT)
    string(REGEX REPLACE "^([^=]+)=(.*)$" "\\1=set:\\2" setting "${setting}")
    list(APPEND modifications "${setting}")
  endforeach()
  if(modifications)
    # gtest_discover_tests flattens lists, so a list-valued property is set by a script that ctest reads later.
    set(script "${CMAKE_CURRENT_BINARY_DIR}/${program}_${arg_LABEL}_environment.cmake")
    file(WRITE "${script}" "if(${program}_${arg_LABEL})\n  set_tests_properties(\${${program}_${arg_LABEL}} "
                           "PROPERTIES ENVIRONMENT_MODIFICATION [[${modifications}]])\nendif()\n")
  endif()
  gtest_discover_tests(${program} TEST_PREFIX "${arg_LABEL}." TEST_FILTER "${arg_FILTER}" NO_PRETTY_VALUES
                       TEST_LIST ${program}_${arg_LABEL} DISCOVERY_TIMEOUT 60 PROPERTIES ${properties})
  if(modifications)
    set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${script}")
  endif()
endfunction()

function(epccl_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL;FILTER;TIMEOUT" "SOURCES;LINK;ENVIRONMENT")
  add_executable(${name} ${arg_SOURCES})
  epccl_use_precompiled_headers(${name})
  target_link_libraries(${name} PRIVATE ${arg_LINK} epccl_headers epccl_test_main GTest::gmock)
  epccl_add_include_roots(${name} PRIVATE)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
  if(EPCCL_SANITIZE AND arg_LABEL STREQUAL gpu) # only host tests run under sanitizers
    set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
  # Optimising GoogleTest's macros takes far longer than running them; heavy loops belong in a library.
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0;-UNDEBUG>")
  epccl_register_tests(${name} LABEL "${arg_LABEL}" FILTER "${arg_FILTER}" TIMEOUT "${arg_TIMEOUT}"
                       ENVIRONMENT ${arg_ENVIRONMENT})
endfunction()
