// What the formulas of graph/pointwise_table.hpp call besides <math.h>. In an epilogue the library's `exp`, `erf` and
// division would take longer than the products.
#pragma once

namespace spotweld::cuda {

inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Within 3 ulp, besides what half an ulp of x changes.
inline float logistic(float x) {
  float result = 1 + power_of_two(x * -1.44269504f);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  return result;
}
inline double logistic(double x) { return 1 / (1 + exp(-x)); }

inline float normal_pdf(float x) { return 0.398942280f * power_of_two(x * x * -0.721347520f); }
inline double normal_pdf(double x) { return 0.3989422804014327 * exp(-0.5 * x * x); }

/// Within 2e-7. The tail's logarithm is a minimax polynomial, which keeps falling beyond the range of the fit.
inline float normal_cdf(float x) {
  constexpr float kCoefficients[] = {1.88769081e-5f,  -9.11774696e-5f, -3.56624398e-4f, 7.33138993e-3f,
                                     -5.26632182e-2f, -0.459161282f,   -1.15110946f,    -1};
  float logarithm = -1.10599058e-6f;
#pragma unroll
  for (const float coefficient : kCoefficients) logarithm = logarithm * fabsf(x) + coefficient;
  const float tail = power_of_two(logarithm);
  return x > 0 ? 1 - tail : tail;
}
inline double normal_cdf(double x) { return 0.5 + 0.5 * erf(x * 0.7071067811865476); }

}  // namespace spotweld::cuda
