#include "cpu/matmul.hpp"

namespace spotweld::cpu {

// The builds of eigen_matmul.cpp.
// clang-format off
namespace baseline { template <class T> Matmul<T> add_product; }
namespace avx2     { template <class T> Matmul<T> add_product; }
namespace avx512   { template <class T> Matmul<T> add_product; }
// clang-format on

template <class T>
void add_product(Matrix<const T> left, Matrix<const T> right, Transposed transposed, Matrix<T> sum) {
#ifdef SPOTWELD_X86_BUILDS
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
    return avx512::add_product<T>(left, right, transposed, sum);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return avx2::add_product<T>(left, right, transposed, sum);
  }
#endif
  baseline::add_product<T>(left, right, transposed, sum);
}

template Matmul<float> add_product<float>;
template Matmul<double> add_product<double>;

}  // namespace spotweld::cpu
