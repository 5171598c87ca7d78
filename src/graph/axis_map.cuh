// Which pixels a resampling connects along one axis, and with what weights. Both compilers include this file.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

namespace spotweld {

enum class Sampling : unsigned char {
  Nearest,
  Linear,
  Area,  ///< The mean of the inputs that an output overlaps.
};

/// The part of a map that is a kernel's constant.
struct Sampler {
  Sampling kind = Sampling::Nearest;
  bool centered = false;  ///< Output `o` lies at `o + 1/2`, not at `o`.
  bool in_fp64 = false;   ///< Positions are, as PyTorch's are for linear sampling of fp64 tensors.

  bool operator==(const Sampler&) const = default;
};

struct Span {
  int begin;
  int end;
};

/// A sparse matrix from `inputs` to `outputs`, in closed form. Positions are rounded as PyTorch rounds them.
struct AxisMap {
  Sampler sampler;
  int inputs = 1;
  int outputs = 1;
  double scale = 1;  ///< Inputs for each output. It is a value of the positions' type.

  bool operator==(const AxisMap&) const = default;

  /// What an output reads; or if transposed, the outputs that read an input. Both ends grow with the index. A linear
  /// span has two taps even if one weighs nothing, and one past the edge reads the edge.
  [[nodiscard]] Span span(int index, bool transposed) const {
    if (sampler.kind == Sampling::Area)
      return transposed ? overlap(index, inputs, outputs) : overlap(index, outputs, inputs);
    const int taps = sampler.kind == Sampling::Linear ? 2 : 1;
    if (transposed) return {first_reader(index + 1 - taps), first_reader(index + 1)};
    return {source(index), source(index) + taps};
  }

  /// Of a tap in the index's span.
  template <class Real>
  [[nodiscard]] Real weight(int index, int tap, bool transposed) const {
    const int output = transposed ? tap : index;
    const int input = transposed ? index : tap;
    if (sampler.kind == Sampling::Nearest) return 1;
    if (sampler.kind == Sampling::Area) {
      const auto [begin, end] = overlap(output, outputs, inputs);
      return 1 / static_cast<Real>(end - begin);
    }
    const int first = source(output);
    const Real past = sampler.in_fp64 ? static_cast<Real>(position<double>(output) - first)
                                      : position<float>(output) - static_cast<float>(first);
    if (input != first) return past;
    return transposed && input == inputs - 1 ? 1 : 1 - past;  // The edge is both taps.
  }

  /// An output's first tap, but for an area's.
  [[nodiscard]] int source(int output) const {
    const int first =
        sampler.in_fp64 ? static_cast<int>(position<double>(output)) : static_cast<int>(position<float>(output));
    return first < inputs ? first : inputs - 1;
  }

 private:
  [[nodiscard]] float offset() const { return sampler.centered ? 0.5f : 0; }
  [[nodiscard]] float shift() const { return sampler.kind == Sampling::Linear ? offset() : 0; }

  /// It rounds once, whatever the compiler, so that spans and weights agree.
  template <class Position>
  [[nodiscard]] Position position(int output) const {
    const Position at = static_cast<Position>(output) + offset();
    if constexpr (sizeof(Position) == 4) {
      return fmaxf(fmaf(static_cast<float>(scale), at, -shift()), 0);
    } else {
      return fmax(fma(scale, at, -static_cast<double>(shift())), 0.0);
    }
  }

  /// The first output whose source is not before `input`. Rounding puts the guess at most one off.
  [[nodiscard]] int first_reader(int input) const {
    const auto wanted = static_cast<float>(input);
    const auto is_before = [&](int output) {
      return sampler.in_fp64 ? position<double>(output) < wanted : position<float>(output) < wanted;
    };
    const float exact = (wanted + shift()) * (1 / static_cast<float>(scale)) - offset();
    const int guess = static_cast<int>(fmaxf(fminf(ceilf(exact), static_cast<float>(outputs)), 0));
    const int first = guess - 1 + int{is_before(guess - 1)} + int{is_before(guess)};
    return input <= 0 ? 0 : input >= inputs || first > outputs ? outputs : first;
  }

  /// Of `other` equal parts of a line, those that overlap the `index`-th of `count`.
  static Span overlap(unsigned index, unsigned count, unsigned other) {
    return {static_cast<int>(index * other / count), static_cast<int>(((index + 1) * other + count - 1) / count)};
  }
};

}  // namespace spotweld
