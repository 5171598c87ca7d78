// What the skeletons' launchers share. Each turns a step of the plan into a kernel's source and arguments.
#pragma once

#include <any>
#include <string>
#include <vector>

#include "cuda/codegen/arguments.hpp"
#include "cuda/jit/source.hpp"
#include "cuda/kernels/tiles.cuh"

namespace spotweld::cuda {

/// One way for a skeleton to run a step.
struct Candidate {
  std::string name;   ///< The kernel's. No two of a step's are alike.
  double cycles = 0;  ///< By the skeleton's cost model.
  std::any tile;      ///< What its `launch` needs to know.
};

struct Launch {
  Source source;
  LaunchShape shape;
  Arguments arguments;
  int candidates = 1;  ///< How many the cost model ranked.
  int choice = 0;      ///< Identifies the chosen one, for `Tuning`.
  Candidate chosen;
};

/// How the engine lays a partial buffer out.
struct PartLayout {
  int parts = 0;
  Route merge = Route::kSum;  ///< How they merge; `kMean` stands for the variance too.
};

struct Context {
  KernelPlan& plan;
  Hardware hardware;
  std::vector<PartLayout> layouts;
  /// Kernels walk their rows in alternating directions, so that each starts on what the last left in the L2 cache.
  bool reversed = false;
  int64_t max_parts = 1;  ///< Of any partial buffer. Fewer need less workspace.

  /// Sizes a partial buffer.
  void set_parts(BufferId buffer, int64_t parts, Route merge);
  void set_parts(const Kernel& kernel, int64_t parts);
};

/// The store that fills a buffer densely, or -1.
int store_of(const Kernel& kernel, BufferId buffer);
/// Whether an access is all that a kernel has stored there, row for row.
bool is_result_of(const Kernel& kernel, const Access& access, const Shape& shape);
/// Whether a buffer is read more than once, or by the caller. Otherwise a chained step may keep it on the chip.
bool has_other_readers(const KernelPlan& plan, BufferId buffer);

/// Whether a convolution's blocks must share its sums, as `split_epilogues` has decided.
inline bool writes_parts(const KernelPlan& plan, const Kernel& kernel) {
  return !kernel.stores.empty() && plan.buffers[kernel.stores[0].buffer].partial;
}
/// The numbers that a part of a reduction has for each element.
inline int part_fields(const Reduction& reduction) { return reduction.op == Op::Moments ? 3 : 1; }

/// Kernels count rows, columns and blocks in an int, which needs room for a last ragged tile.
void check_fits_index(int64_t count);
int to_index(int64_t count);
Divisor make_divisor(int64_t value);
inline PixelGrid make_grid(int64_t height, int64_t width) { return {make_divisor(height), make_divisor(width)}; }
inline Depths make_depths(int64_t walked, int64_t other) { return {make_divisor(walked), to_index(other)}; }
inline int64_t pixel_count(const Volume& grid) { return grid.n * grid.d * grid.h * grid.w; }
/// As planes.
Extent make_extent(const Shape& image);
StaticWindow static_window(const Term& term);

/// As the kernels spell them.
std::string_view type_name(DType dtype);
std::string to_source(const StaticWindow& window);

/// A skeleton as one launch uses it.
struct Instance {
  std::string name;
  std::string_view header;
  std::string definitions;  ///< What the arguments' types need.
  std::string type;         ///< Becomes `Kernel`, whose `Shared` must fit the launch's shared memory. It may be empty.
  std::string body = "Kernel(args).run()";
  int blocks_per_multiprocessor = 1;
};

/// Writes the kernel's source, in which `args` is of the type `Arguments`.
Launch make_launch(const LaunchShape& shape, Arguments arguments, const Instance& instance);

}  // namespace spotweld::cuda
