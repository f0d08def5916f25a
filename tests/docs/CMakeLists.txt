if(NOT EPCCL_SANITIZE)
  add_test(NAME host.Manual.ExamplesAndLinksAreSound
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/manual_test" $<TARGET_FILE:epccl-perf> ${EPCCL_HEADER_FLAGS})
  add_test(NAME host.Manual.ThePythonReferenceIsCurrent COMMAND "${PROJECT_SOURCE_DIR}/tools/python-reference" --check)
  set_tests_properties(host.Manual.ExamplesAndLinksAreSound host.Manual.ThePythonReferenceIsCurrent
                       PROPERTIES LABELS host TIMEOUT 120)
endif()
