// The checks that contractions and pooling share.
#pragma once

#include "base/check.hpp"
#include "graph/graph.hpp"

namespace spotweld {

inline void check_window(std::string_view who, const Window& window) {
  constexpr int64_t kLimit = int64_t{1} << 20;
  for (const WindowAxis& w : window) {
    check(std::min({w.size, w.stride, w.dilation}) > 0 && std::min(w.before, w.after) >= 0,
          "{}: size, stride and dilation must be positive, and padding not negative", who);
    check(std::max({w.size, w.stride, w.dilation, w.before, w.after}) <= kLimit,
          "{}: size, stride, dilation and padding must be at most {}", who, kLimit);
  }
}

inline void check_window(std::string_view who, const Shape& image, const Window& window) {
  check(image.size() == 4, "{}: expected an N,H,W,C tensor, got shape {}", who, image);
  check_window(who, window);
}

/// The N,P,Q,C that a window makes of N,H,W,C.
inline Shape slide(std::string_view who, const Shape& image, const Window& window) {
  check_window(who, image, window);
  Shape result = image;
  for (int axis = 0; axis < 2; ++axis) {
    const WindowAxis& w = window[axis];
    result[axis + 1] = w.outputs(image[axis + 1]);
    check(result[axis + 1] > 0, "{}: a window that spans {} does not fit {} padded elements", who, w.span(),
          image[axis + 1] + w.before + w.after);
  }
  return result;
}

inline void check_dy(std::string_view who, Tensor dy, const Shape& expected) {
  check(dy->shape == expected, "{}: the output's gradient must have shape {}, got {}", who, expected, dy->shape);
}

}  // namespace spotweld
