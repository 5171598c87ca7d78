// Declarations only: eigen_matmul.cpp includes this under instruction sets that the machine may lack.
#pragma once

#include <cstdint>

namespace spotweld::cpu {

/// A row-major view.
template <class T>
struct Matrix {
  T* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t stride;
};

enum class Transposed : std::uint8_t { Neither, Left, Right };

template <class T>
using Matmul = void(Matrix<const T> left, Matrix<const T> right, Transposed transposed, Matrix<T> sum);

/// `sum += left * right`, on the calling thread, with the widest vectors that the machine has.
template <class T>
void add_product(Matrix<const T> left, Matrix<const T> right, Transposed transposed, Matrix<T> sum);

}  // namespace spotweld::cpu
