cmake_minimum_required(VERSION 3.24)
project(spotweld LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)

# NVRTC reads the kernel skeletons from memory, so the library carries their text.
file(GLOB kernel_headers CONFIGURE_DEPENDS src/cuda/kernels/*.cuh)
set(embed_script "${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake")
add_custom_command(
  OUTPUT kernel_headers.cpp
  COMMAND "${CMAKE_COMMAND}" "-DHEADERS=${kernel_headers}" -DOUTPUT=kernel_headers.cpp -P "${embed_script}"
  DEPENDS ${kernel_headers} "${embed_script}"
  VERBATIM)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/base/*.cpp src/graph/*.cpp src/planner/*.cpp src/cuda/*.cpp)
add_library(spotweld STATIC ${sources} kernel_headers.cpp)
target_include_directories(spotweld PUBLIC include src)
target_compile_options(spotweld PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(spotweld PUBLIC fmt::fmt-header-only Threads::Threads ${CMAKE_DL_LIBS})
include(src/cpu/CMakeLists.txt OPTIONAL)

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core STABLE_ABI ${binding_sources})
target_link_libraries(_core PRIVATE spotweld)
install(TARGETS _core LIBRARY DESTINATION spotweld)
