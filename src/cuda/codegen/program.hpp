// Generates a program's struct, which kernels/program.cuh describes. Sizes and strides stay out of its source, so
// that a new image size rarely compiles.
#pragma once

#include "cuda/codegen/launch.hpp"

namespace spotweld::cuda {

/// A kernel's elements as a matrix: its columns are the axes from `split` on.
struct Matrix {
  Shape shape;
  int split = 0;
  int sliced = 0;  ///< So many axes count slices. A thread reads anew for each what is the same in all of its rows.

  [[nodiscard]] int64_t rows() const { return product(shape, 0, split); }
  [[nodiscard]] int64_t columns() const { return product(shape, split, length(shape)); }
};

/// With the channels as its columns.
inline Matrix matrix_of(const Kernel& kernel) { return {kernel.shape, length(kernel.shape) - 1}; }

/// The same access with one axis for the rows and one for the columns, if it has no guards and strides can say that.
std::optional<Access> flattened(const Access& access, const Matrix& matrix);

struct Routes {
  std::vector<Route> loads;  ///< Of `sources`.
  std::vector<Route> stores;
};

/// A program's loads, then its indices as accesses without a buffer.
std::vector<Access> sources(const Kernel& kernel);

/// Whether a kernel loads a value for each image and channel.
bool has_image_loads(const Kernel& kernel);
/// Whether each image of a convolution has tiles of its own, so that its program can reduce it or keep its values.
bool tiles_by_image(const Kernel& kernel);

/// The fastest routes for a thread that has `width` neighbouring columns.
Routes routes_of(const Context& context, const Kernel& kernel, const Matrix& matrix, int width);

class ProgramCode {
 public:
  /// Uses the kernel's program, stores and reductions. A store without a buffer is a result for the skeleton.
  ProgramCode(const Context& context, const Kernel& kernel, Matrix matrix, const Routes& routes);

  /// Equal programs give equal text.
  [[nodiscard]] std::string definition(std::string_view name) const {
    return fields.definition(name, types_, functions_);
  }

  Arguments fields;

 private:
  void add_fields();
  std::string locate(const Access& access);
  [[nodiscard]] std::string run() const;
  std::string number(int64_t value);
  std::string divisor(AxisRange axes);

  const KernelPlan& plan_;
  const Kernel& kernel_;
  Matrix matrix_;
  std::vector<int64_t> numbers_;
  std::vector<AxisRange> divisors_;
  std::string types_;
  std::string functions_;
};

}  // namespace spotweld::cuda
