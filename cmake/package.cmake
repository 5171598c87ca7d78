# What `cmake --install` gives: the public headers, a static library, and the files that find_package(spotweld) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Not through CMAKE_CXX_FLAGS, which would reach Eigen's kernels too: they then take many minutes to compile.
option(SPOTWELD_SANITIZE "Build the library, and all that links it, with ASan and UBSan" OFF)
if(SPOTWELD_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(spotweld PUBLIC ${sanitizers} -D_GLIBCXX_ASSERTIONS)
  target_link_options(spotweld PUBLIC ${sanitizers})
endif()

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/spotweld")
install(DIRECTORY include/spotweld TYPE INCLUDE)
install(TARGETS spotweld EXPORT spotweld INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(EXPORT spotweld NAMESPACE spotweld:: FILE spotweld-targets.cmake DESTINATION "${package_folder}")

write_basic_package_version_file(spotweld-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/spotweld-config.cmake "${PROJECT_BINARY_DIR}/spotweld-config-version.cmake"
        DESTINATION "${package_folder}")
