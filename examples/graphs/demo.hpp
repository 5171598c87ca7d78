// Memory for the C++ examples, which run on the CPU so that they need no CUDA toolkit. For a GPU, compile for "cuda"
// and pass pointers from cudaMalloc and a stream.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <spotweld/spotweld.hpp>
#include <vector>

/// Runs a plan with a workspace of its own.
inline void run(const spotweld::Plan& plan, const spotweld::Arguments& arguments) {
  std::cout << plan << '\n';
  std::vector<std::byte> workspace(plan.workspace_bytes());
  plan.run(arguments, workspace.data(), workspace.size());
}

/// Memory for a dense tensor, with one value throughout.
template <class T = float>
std::vector<T> filled(const spotweld::Tensor& x, T value = 0) {
  std::int64_t count = 1;
  for (const std::int64_t size : x.shape()) count *= size;
  return std::vector<T>(count, value);
}

/// Prints a result, and returns whether it is the one that the example's inputs should give.
inline bool expect(const char* what, double got, double expected) {
  std::cout << what << " = " << got << " (expected " << expected << ")\n";
  return std::abs(got - expected) <= 1e-5 * std::abs(expected);
}
