// Reductions keep partial results, and merge them in a fixed order: no atomics, so that every run gives the same bits.
// In memory they are [element][field][part], so that the lanes which merge an element read neighbouring words.
#pragma once

#include "numbers.cuh"

namespace spotweld::cuda {

// A reduction's `Running` form takes a thread's values, and `result()` turns it into the form that merges.

template <class Real>
struct Sum {
  using Running = Sum;
  static constexpr int kFields = 1;
  Real fields[kFields] = {};

  template <int N>
  void add(const Real (&values)[N], const bool (&valid)[N], int /*count*/) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (valid[i]) fields[0] += values[i];
    }
  }
  [[nodiscard]] Sum result() const { return *this; }
  void merge(const Sum& other) { fields[0] += other.fields[0]; }
};

/// NaN wins.
template <class Real, int kSign>
struct Extreme {
  using Running = Extreme;
  static constexpr int kFields = 1;
  Real fields[kFields] = {-kSign * __int_as_float(0x7f800000)};

  template <int N>
  void add(const Real (&values)[N], const bool (&valid)[N], int /*count*/) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (valid[i]) fields[0] = pick(fields[0], values[i]);
    }
  }
  [[nodiscard]] Extreme result() const { return *this; }
  void merge(const Extreme& other) { fields[0] = pick(fields[0], other.fields[0]); }

 private:
  static float pick(float a, float b) {
    if constexpr (kSign > 0) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if constexpr (kSign < 0) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  static double pick(double a, double b) { return kSign * a > kSign * b || a != a ? a : b; }
};

template <class Real>
using Max = Extreme<Real, 1>;
template <class Real>
using Min = Extreme<Real, -1>;

/// Count, mean and the sum of squared distances from the mean. Unlike a sum of squares, it survives a large mean.
template <class Real>
struct Moments {
  enum { kCount, kMean, kSquares, kFields };
  Real fields[kFields] = {};

  /// Sums the distances from the thread's first value, which is about as near the mean as any.
  struct Running {
    int count = 0;
    Real pivot = 0;
    Real sum = 0;
    Real squares = 0;

    template <int N>
    void add(const Real (&values)[N], const bool (&valid)[N], int valid_count) {
      Real first = 0;
#pragma unroll
      for (int i = N - 1; i >= 0; --i) first = valid[i] ? values[i] : first;
      pivot = count == 0 ? first : pivot;
      count += valid_count;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Real distance = values[i] - pivot;
        if (valid[i]) sum += distance, squares += distance * distance;
      }
    }

    [[nodiscard]] Moments result() const {
      const Real offset = share(sum, Real(count));
      const Real centred = squares - sum * offset;
      return {{Real(count), pivot + offset, centred < 0 ? 0 : centred}};
    }
  };

  void merge(const Moments& other) {
    const Real count = fields[kCount] + other.fields[kCount];
    const Real distance = other.fields[kMean] - fields[kMean];
    const Real step = distance * share(other.fields[kCount], count);
    fields[kSquares] += other.fields[kSquares] + step * fields[kCount] * distance;
    fields[kMean] += step;
    fields[kCount] = count;
  }

  [[nodiscard]] Real mean() const { return fields[kMean]; }
  [[nodiscard]] Real variance() const { return share(fields[kSquares], fields[kCount]); }

 private:
  static float share(float amount, float count) { return __fdividef(amount, fmaxf(count, 1)); }
  static double share(double amount, double count) { return amount / fmax(count, 1.0); }
};

template <class Reduction>
void merge_with_lane(Reduction& mine, int distance) {
  Reduction other;
#pragma unroll
  for (int f = 0; f < Reduction::kFields; ++f) other.fields[f] = __shfl_xor_sync(kAllLanes, mine.fields[f], distance);
  mine.merge(other);
}

/// Merges the results of 2^lanes_log2 neighbouring lanes. The first of them has the answer.
template <class Reduction>
void merge_lanes(Reduction& mine, int lanes_log2) {
  for (int level = 0; level < lanes_log2; ++level) merge_with_lane(mine, 1 << level);
}

template <class Reduction>
void store_part(const Reduction& result, void* partials, i64 element, int part, int parts) {
  using Real = decltype(+result.fields[0]);
#pragma unroll
  for (int f = 0; f < Reduction::kFields; ++f) {
    static_cast<Real*>(partials)[(element * Reduction::kFields + f) * parts + part] = result.fields[f];
  }
}

/// Merges an element's parts. Neighbouring lanes share them, a batch at a time so that the loads overlap.
template <class Reduction, class T>
Reduction merge_parts(const T* partials, i64 element, int parts, int lanes_log2) {
  constexpr int kBatch = sizeof(Reduction) > 12 ? 3 : 9;
  const int lanes = 1 << lanes_log2;
  partials += element * Reduction::kFields * parts;
  Reduction result;
#pragma unroll 1
  for (int first = threadIdx.x & (lanes - 1); first < parts; first += kBatch * lanes) {
    Reduction batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
#pragma unroll
      for (int f = 0; f < Reduction::kFields; ++f) {
        if (first + i * lanes < parts) batch[i].fields[f] = partials[f * parts + first + i * lanes];
      }
    }
#pragma unroll
    for (const Reduction& part : batch) result.merge(part);
  }
  merge_lanes(result, lanes_log2);
  return result;
}

/// N running results for each reduction of a List.
template <class Reductions, int N>
struct Results {};

template <class First, class... Rest, int N>
struct Results<List<First, Rest...>, N> {
  typename First::Running first[N];
  Results<List<Rest...>, N> rest;
};

template <int I, class Results>
auto& get(Results& results) {
  if constexpr (I == 0) {
    return results.first;
  } else {
    return get<I - 1>(results.rest);
  }
}

}  // namespace spotweld::cuda
