if(EPCCL_SANITIZE)
  return()
endif()

set(abi "${PROJECT_SOURCE_DIR}/tools/abi")
add_custom_target(abi COMMAND "${abi}" --update -- ${EPCCL_HEADER_FLAGS} VERBATIM)
add_test(NAME host.Abi.IsWhatWasPromised COMMAND "${abi}" --library $<TARGET_FILE:epccl> -- ${EPCCL_HEADER_FLAGS})
add_test(NAME host.Abi.OnlyAdditionsAreAccepted COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/abi_test")

# Never edit these folders. released/ has the first header that was published, and 0.1.0/ is that release's.
foreach(header released 0.1.0)
  add_executable(step_${header} step.c)
  target_include_directories(step_${header} BEFORE PRIVATE ${header})
  target_link_libraries(step_${header} PRIVATE epccl Threads::Threads)
  set_target_properties(step_${header} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
endforeach()
add_test(NAME host.Abi.AProgramBuiltWithTheFirstHeaderRuns COMMAND step_released)
add_test(NAME host.Abi.ACProgramOfTheFirstReleaseRuns COMMAND step_0.1.0)

set_tests_properties(host.Abi.IsWhatWasPromised host.Abi.OnlyAdditionsAreAccepted
                     host.Abi.AProgramBuiltWithTheFirstHeaderRuns host.Abi.ACProgramOfTheFirstReleaseRuns
                     PROPERTIES LABELS host TIMEOUT 120 ENVIRONMENT EPCCL_SOCKET_IFNAME=lo)

if(TARGET epccl-python)
  add_test(NAME host.Abi.APythonProgramOfTheFirstReleaseRuns
           COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/0.1.0/step.py")
  set_tests_properties(host.Abi.APythonProgramOfTheFirstReleaseRuns PROPERTIES LABELS host TIMEOUT 120
    ENVIRONMENT "EPCCL_DEVICE=host;EPCCL_SOCKET_IFNAME=lo;GLOO_SOCKET_IFNAME=lo;OMP_NUM_THREADS=1"
    ENVIRONMENT_MODIFICATION "PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python")
endif()
