# The model shares no code with the library, so a sanitizer has nothing to add.
if(NOT EPCCL_SANITIZE)
  add_test(NAME host.model.Protocol COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check")
  set_tests_properties(host.model.Protocol PROPERTIES LABELS host TIMEOUT 120)
endif()
