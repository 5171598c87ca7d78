cmake_minimum_required(VERSION 3.24)
file(STRINGS include/spotweld/version.hpp version REGEX "kVersion")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(spotweld VERSION ${version} LANGUAGES CXX)

if(SKBUILD OR Python_EXECUTABLE)
  set(has_python ON)
endif()
option(SPOTWELD_PYTHON "Build the Python module, not the C++ package" ${has_python})
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/dependencies.cmake)

# NVRTC reads the kernel skeletons from memory, so the library carries their text.
file(GLOB kernel_headers CONFIGURE_DEPENDS src/cuda/kernels/*.cuh src/graph/*.cuh)
set(embed_script "${PROJECT_SOURCE_DIR}/cmake/embed_headers.cmake")
add_custom_command(
  OUTPUT kernel_headers.cpp
  COMMAND "${CMAKE_COMMAND}" "-DHEADERS=${kernel_headers}" -DOUTPUT=kernel_headers.cpp -P "${embed_script}"
  DEPENDS ${kernel_headers} "${embed_script}"
  VERBATIM)

add_library(spotweld STATIC kernel_headers.cpp)

# With CMAKE_UNITY_BUILD each folder is one translation unit, so fmt and the standard library are compiled once for it.
set_target_properties(spotweld PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(folder api base cuda graph plan planner)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
  target_sources(spotweld PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
endforeach()

add_library(spotweld::spotweld ALIAS spotweld)
target_compile_features(spotweld PUBLIC cxx_std_20)
target_include_directories(spotweld PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" PRIVATE src)
target_include_directories(spotweld SYSTEM PRIVATE "${NLOHMANN_JSON_INCLUDE_DIR}")
target_compile_options(spotweld PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(spotweld PRIVATE $<BUILD_INTERFACE:fmt::fmt-header-only> Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/cpu_engine.cmake)

if(SPOTWELD_PYTHON)
  file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
  nanobind_add_module(_core STABLE_ABI ${binding_sources})
  target_include_directories(_core PRIVATE src)
  target_link_libraries(_core PRIVATE spotweld fmt::fmt-header-only)
  nanobind_add_stub(stub MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core)
  install(TARGETS _core LIBRARY DESTINATION spotweld)
  install(FILES "${PROJECT_BINARY_DIR}/_core.pyi" DESTINATION spotweld)
else()
  include(cmake/package.cmake)
endif()
