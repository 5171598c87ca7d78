# What the build needs, from the system's packages or from those installed beside the Python interpreter.
if(SPOTWELD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)

  # The wheels of fmt and Eigen unpack into cmeel.prefix; those of nanobind and nlohmann/json into their own folders.
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
    OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
  foreach(folder IN LISTS python_path)
    list(APPEND CMAKE_PREFIX_PATH "${folder}/cmeel.prefix" "${folder}/nanobind/cmake" "${folder}/nlohmann_json")
  endforeach()
  find_package(nanobind CONFIG REQUIRED)
endif()

find_package(fmt 9 REQUIRED)
find_package(Eigen3 REQUIRED)
find_package(Threads REQUIRED)
find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp REQUIRED)  # Its wheel has no CMake files.
