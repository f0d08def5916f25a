epccl_add_test(base_test LABEL host SOURCES settings_test.cc system_test.cc LINK epccl_base)
target_link_options(base_test PRIVATE LINKER:--wrap=getsockopt)

# Copied beside the program, so that the build folder can be moved.
configure_file("${PROJECT_SOURCE_DIR}/docs/settings.md" "${PROJECT_BINARY_DIR}/tests/settings.md" COPYONLY)
