// Built once for each instruction set, which SPOTWELD_ISA names. The build also renames Eigen's namespace: otherwise
// the linker would keep one copy of each of its inline functions, perhaps one that this machine cannot run.
#include <Eigen/Core>

#include "cpu/matmul.hpp"

namespace spotweld::cpu::SPOTWELD_ISA {

template <class T>
void add_product(Matrix<const T> left, Matrix<const T> right, Transposed transposed, Matrix<T> sum) {
  using Dense = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using Stride = Eigen::OuterStride<>;
  const Eigen::Map<const Dense, Eigen::Unaligned, Stride> a(left.data, left.rows, left.columns, Stride(left.stride));
  const Eigen::Map<const Dense, Eigen::Unaligned, Stride> b(right.data, right.rows, right.columns,
                                                            Stride(right.stride));
  Eigen::Map<Dense, Eigen::Unaligned, Stride> c(sum.data, sum.rows, sum.columns, Stride(sum.stride));
  if (transposed == Transposed::Left) {
    c.noalias() += a.transpose() * b;
  } else if (transposed == Transposed::Right) {
    c.noalias() += a * b.transpose();
  } else {
    c.noalias() += a * b;
  }
}

template Matmul<float> add_product<float>;
template Matmul<double> add_product<double>;

}  // namespace spotweld::cpu::SPOTWELD_ISA
