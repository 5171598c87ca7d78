# A project of its own, built against an installed Spotweld: cmake -S . -B build -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.24)
project(spotweld_classify LANGUAGES CXX)

find_package(spotweld REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(stb REQUIRED IMPORTED_TARGET stb)  # Debian's libstb-dev.

add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE spotweld::spotweld PkgConfig::stb)
