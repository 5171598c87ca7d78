# A project of its own, built against an installed Spotweld: cmake -S . -B build -DCMAKE_PREFIX_PATH=<prefix>
cmake_minimum_required(VERSION 3.24)
project(spotweld_examples LANGUAGES CXX)

find_package(spotweld REQUIRED)

enable_testing()
file(GLOB examples *.cpp)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE spotweld::spotweld)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
