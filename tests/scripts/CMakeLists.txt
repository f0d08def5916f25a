foreach(case configure layers mps setup)
  add_test(NAME host.Scripts.${case} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/scripts_test" ${case})
  set_tests_properties(host.Scripts.${case} PROPERTIES LABELS host TIMEOUT 60)
endforeach()

if(MPI_C_FOUND AND NOT EPCCL_SANITIZE)
  add_test(NAME host.Scripts.cluster-report COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/cluster_report_test" "${PROJECT_BINARY_DIR}")
  set_tests_properties(host.Scripts.cluster-report PROPERTIES LABELS host TIMEOUT 120)
endif()
