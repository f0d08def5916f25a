if(EPCCL_SANITIZE)
  return()
endif()

set(abi "${PROJECT_SOURCE_DIR}/tools/abi")
add_custom_target(abi COMMAND "${abi}" --update -- ${EPCCL_HEADER_FLAGS} VERBATIM)
add_test(NAME host.Abi.IsWhatWasPromised COMMAND "${abi}" --library $<TARGET_FILE:epccl> -- ${EPCCL_HEADER_FLAGS})
add_test(NAME host.Abi.OnlyAdditionsAreAccepted COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/abi_test")

# released/epccl.h is the first header that was published. Never edit it.
add_executable(released_step step.c)
target_include_directories(released_step BEFORE PRIVATE released)
target_link_libraries(released_step PRIVATE epccl Threads::Threads)
set_target_properties(released_step PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
add_test(NAME host.Abi.AProgramBuiltWithTheFirstHeaderRuns COMMAND released_step)

set_tests_properties(host.Abi.IsWhatWasPromised host.Abi.OnlyAdditionsAreAccepted
                     host.Abi.AProgramBuiltWithTheFirstHeaderRuns
                     PROPERTIES LABELS host TIMEOUT 120 ENVIRONMENT EPCCL_SOCKET_IFNAME=lo)
