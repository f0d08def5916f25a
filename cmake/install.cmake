# What lets other projects find an installed epccl. Both files work wherever the tree is moved.

include(CMakePackageConfigHelpers)

set(package "${CMAKE_INSTALL_LIBDIR}/cmake/epccl")
install(EXPORT epccl NAMESPACE epccl:: FILE epccl-targets.cmake DESTINATION "${package}")
write_basic_package_version_file(epccl-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES pkg/epccl-config.cmake "${PROJECT_BINARY_DIR}/epccl-config-version.cmake" DESTINATION "${package}")

file(RELATIVE_PATH pkgconfig_to_include "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(pkg/epccl.pc.in epccl.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/epccl.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

install(FILES include/epccl.h TYPE INCLUDE)
install(FILES README.md LICENSE TYPE DOC)
install(DIRECTORY docs pkg/licenses TYPE DOC)
install(DIRECTORY tools/examples DESTINATION "${CMAKE_INSTALL_DOCDIR}/tools" PATTERN CMakeLists.txt EXCLUDE
        PATTERN __pycache__ EXCLUDE)
