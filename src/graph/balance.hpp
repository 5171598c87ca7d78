#pragma once

#include <vector>

#include "graph/ops.hpp"

namespace spotweld {

/// Rounds fp32 values to those that TF32 holds.
Tensor to_tf32(Tensor x);

/// Rounds the filters of one contraction, which have scales folded into them and so may be of any size. fp16 and
/// the 8-bit types would underflow or overflow. There each output channel's weights are divided by a factor that puts
/// the largest near the top of the range, and the sums are multiplied by it again.
class Balance {
 public:
  struct Filter {
    Tensor exact;
    int output_axis = 0;
  };

  Balance(const std::vector<Filter>& filters, DType dtype, bool tf32 = false);

  /// The operand for a filter, which must be no larger than those that the balance was made for.
  [[nodiscard]] Tensor operand(const Filter& filter) const;
  /// What that stands for.
  [[nodiscard]] Tensor rounded(const Filter& filter) const;
  /// The sum of contractions of such operands, plus a `shift` that may be null.
  [[nodiscard]] Tensor sum(const std::vector<Tensor>& products, Tensor shift, DType dtype) const;

 private:
  [[nodiscard]] Tensor factor_for(const Filter& filter) const;

  DType dtype_;
  bool tf32_;
  Tensor factor_;  ///< Null for the types that have fp32's range.
};

}  // namespace spotweld
