# What `cmake --install` gives: the public headers, a static library, and the files that find_package(spotweld) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/spotweld")
install(DIRECTORY include/spotweld TYPE INCLUDE)
install(TARGETS spotweld EXPORT spotweld INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT spotweld NAMESPACE spotweld:: FILE spotweld-targets.cmake DESTINATION "${package_folder}")

write_basic_package_version_file(spotweld-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/spotweld-config.cmake "${PROJECT_BINARY_DIR}/spotweld-config-version.cmake"
        DESTINATION "${package_folder}")
