// What the skeletons' launchers share. Each turns a step of the plan into a kernel's source and arguments.
#pragma once

#include <string>
#include <vector>

#include "cuda/codegen/arguments.hpp"
#include "cuda/jit/source.hpp"
#include "cuda/kernels/geometry.cuh"

namespace spotweld::cuda {

struct Launch {
  Source source;
  LaunchShape shape;
  Arguments arguments;
  int candidates = 1;  ///< How many tiles the cost model ranked.
  double cycles = 0;   ///< Its estimate for the chosen one, if it has one.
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
  int choice = 0;         ///< Which of the cost model's candidates the current step takes.
  int64_t max_parts = 1;  ///< Of any partial buffer. Fewer need less workspace.
  bool shares_gpu = false;

  /// Sizes a partial buffer.
  void set_parts(BufferId buffer, int64_t parts, Route merge);
  void set_parts(const Kernel& kernel, int64_t parts);
};

template <class Tile>
Tile choose_tile(std::vector<Tile> tiles, const Context& context, Launch& launch) {
  std::ranges::stable_sort(tiles, {}, &Tile::cycles);
  launch.candidates = length(tiles);
  const Tile& chosen = tiles[context.choice % length(tiles)];
  launch.cycles = chosen.cycles;
  return chosen;
}

/// The store that writes a buffer, or -1.
int store_of(const Kernel& kernel, BufferId buffer);

/// Kernels count rows, columns and blocks in an int, which needs room for a last ragged tile.
void check_fits_index(int64_t count);
int to_index(int64_t count);
Divisor make_divisor(int64_t value);
inline PixelGrid make_grid(int64_t height, int64_t width) { return {make_divisor(height), make_divisor(width)}; }
Extent make_extent(const Shape& image);
StaticWindow static_window(const Term& term);

/// As the kernels spell them.
std::string_view type_name(DType dtype);
std::string to_source(const StaticWindow& window);

/// The source of a kernel whose parameter is `args`.
Source make_source(const std::string& name, std::string_view header, std::string_view definitions,
                   std::string_view launch_bounds, std::string_view body);

}  // namespace spotweld::cuda
