file(GLOB cpu_sources CONFIGURE_DEPENDS src/cpu/*.cpp)
list(FILTER cpu_sources EXCLUDE REGEX "/eigen_matmul\\.cpp$")
target_sources(spotweld PRIVATE ${cpu_sources})
# Neither flag changes a value. Without them, square roots and selections do not vectorise.
set_source_files_properties(${cpu_sources} PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math")

# One build of the matrix product; matmul.cpp picks among them at run time. Every configuration gets -O3, which also
# inlines the standard library's helpers, so that no other file can link to a copy with these instructions.
function(add_matmul_build isa)
  set(target spotweld_matmul_${isa})
  add_library(${target} OBJECT src/cpu/eigen_matmul.cpp)
  target_include_directories(${target} PRIVATE src)
  target_compile_definitions(${target} PRIVATE SPOTWELD_ISA=${isa} Eigen=spotweld_eigen_${isa} EIGEN_NO_DEBUG
                                               EIGEN_DONT_PARALLELIZE)
  target_compile_options(${target} PRIVATE -O3 ${ARGN})
  target_link_libraries(${target} PRIVATE Eigen3::Eigen)
  target_sources(spotweld PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

add_matmul_build(baseline)
# The sanitizers do not reach these builds, so one is enough for them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT SPOTWELD_SANITIZE)
  add_matmul_build(avx2 -mavx2 -mfma)
  add_matmul_build(avx512 -mavx512f -mavx512dq -mfma)
  set_source_files_properties(src/cpu/matmul.cpp PROPERTIES COMPILE_DEFINITIONS SPOTWELD_X86_BUILDS)
endif()
