# What the build needs, from the system's packages or from those installed beside the Python interpreter.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)

# The wheels of fmt and Eigen unpack into cmeel.prefix; nanobind keeps its CMake files in its own folder.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
  OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
foreach(folder IN LISTS python_path)
  list(APPEND CMAKE_PREFIX_PATH "${folder}/cmeel.prefix" "${folder}/nanobind/cmake")
endforeach()

find_package(nanobind CONFIG REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(Eigen3 REQUIRED)
find_package(Threads REQUIRED)
