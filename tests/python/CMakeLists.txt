if(NOT EPCCL_BUILD_PYTHON OR EPCCL_SANITIZE)
  return()
endif()

function(epccl_add_python_tests label device)
  set(command "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/run.py" ${device})
  if(TARGET epccl-python)
    set(skips SKIP_RETURN_CODE 77)
  else()
    set(command sh -c [[cat "$0" && false]] "${EPCCL_LEFT_OUT}/python")
  endif()
  add_test(NAME ${label}.python.Package COMMAND ${command})
  set_tests_properties(${label}.python.Package PROPERTIES LABELS ${label} TIMEOUT 600 ${skips} PROCESSORS 4
                       ENVIRONMENT_MODIFICATION "PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python")
endfunction()

epccl_add_python_tests(host cpu)
epccl_add_python_tests(gpu cuda)
