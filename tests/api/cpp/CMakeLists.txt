# Built against an installed Spotweld, like the examples, which it includes.
cmake_minimum_required(VERSION 3.24)
project(spotweld_tests LANGUAGES CXX)

find_package(spotweld REQUIRED)
find_package(GTest REQUIRED)
enable_testing()
add_subdirectory(../../../examples/graphs examples)
add_subdirectory(../../../examples/classify classify)  # check_classify.py runs it, since its model takes PyTorch.

add_executable(test_interface test_interface.cpp)
target_link_libraries(test_interface PRIVATE spotweld::spotweld GTest::gtest_main)
add_test(NAME test_interface COMMAND test_interface)

add_executable(fuzz_readers fuzz_readers.cpp)
target_link_libraries(fuzz_readers PRIVATE spotweld::spotweld)
add_test(NAME fuzz_readers COMMAND fuzz_readers 3000)
