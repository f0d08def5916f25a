epccl_add_test(reference_test LABEL host SOURCES reference_test.cc LINK epccl_reference)

if(TARGET epccl-python AND NOT EPCCL_SANITIZE)
  add_executable(quantize_rows quantize_rows.cc)
  target_link_libraries(quantize_rows PRIVATE epccl_reference)
  add_test(NAME host.Reference.QuantizesAsMlDtypesDoes
           COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/against_ml_dtypes.py" $<TARGET_FILE:quantize_rows>)
  set_tests_properties(host.Reference.QuantizesAsMlDtypesDoes PROPERTIES LABELS host TIMEOUT 120)
endif()
