// What the skeletons know of a generated program. Its struct holds its run-time arguments, and has:
//   Real, kCoreResults, and the Lists Loads and Stores (of Ports) and Reductions;
//   rows, columns, loads[], stores[], partials[];
//   Finals: the types of the reductions' results, if the kernel writes those and not parts;
//   locate<I>(row, column): where load I finds its element, or where store I - Loads::kSize puts it;
//   run(in, out): from the core's results and the loads, to the stores' and the reductions' values.
#pragma once

#include "functions.cuh"
#include "numbers.cuh"

namespace spotweld::cuda {

/// The type of a load whose value is its own offset: the element's coordinate along an axis.
struct Index {};

template <class T, Route R>
struct Port {
  using Type = T;
  static constexpr Route kRoute = R;
  static constexpr bool kIsBit = kSame<T, Bit>;
  static constexpr bool kIsColumn = is_column(R);
};

/// An element's offset. A miss reads as zero.
struct Location {
  i64 offset;
  bool hit = true;
};

template <class Program>
constexpr int kInputs = at_least_one(Program::kCoreResults + Program::Loads::kSize);
template <class Program>
constexpr int kOutputs = Program::Stores::kSize + Program::Reductions::kSize;

template <int I, class Program>
auto* load_pointer(const Program& program) {
  return static_cast<const typename Program::Loads::template At<I>::Type*>(program.loads[I]);
}

template <int I, class Program>
auto* store_pointer(const Program& program) {
  return static_cast<typename Program::Stores::template At<I>::Type*>(program.stores[I]);
}

template <int I, class Program>
void* partials_pointer(const Program& program) {
  return program.partials[I];
}

template <int I, class Program>
typename Program::Real load_element(const Program& program, int row, int column) {
  const Location at = program.template locate<I>(row, column);
  using T = typename Program::Loads::template At<I>::Type;
  if constexpr (kSame<T, Index>) {
    return int(at.offset);
  } else {
    // The conversion comes last, so that the load can be a predicated one rather than a branch.
    return widen<typename Program::Real>(at.hit ? load_pointer<I>(program)[at.offset] : T{});
  }
}

template <int I, class Program>
auto* store_address(const Program& program, int row, int column) {
  return store_pointer<I>(program) + program.template locate<Program::Loads::kSize + I>(row, column).offset;
}

}  // namespace spotweld::cuda
