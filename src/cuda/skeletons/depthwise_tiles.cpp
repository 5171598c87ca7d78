// The tiles of the depthwise skeleton, and what each would cost.
#include <cmath>

#include "base/check.hpp"
#include "cuda/skeletons/costs.hpp"
#include "cuda/skeletons/depthwise.hpp"

namespace spotweld::cuda {
namespace {

constexpr int kMostRegisters = 255;
constexpr int kRegisterFile = 1 << 16;
constexpr int kMostWeightBytes = 48 << 10;

Effort step_effort(const DepthwiseProblem& problem, const DepthwiseTile& tile) {
  const Stencil stencil(problem.window, tile, problem.group);
  const int64_t width = tile.channels;
  const int64_t ring = width * stencil.ring() * tile.pixels;
  const int64_t weights = width * stencil.h.size * stencil.w.size;
  const int64_t pixels_out = int64_t{stencil.rows_out()} * tile.pixels;
  const double products = static_cast<double>(weights * tile.pixels) / stencil.w.divisor;
  const double rounds = problem.convolution != nullptr ? stencil.rounds : 1;
  const Effort lines = strip_effort(problem.context, problem.source, tile.channels, stencil.lines(), stencil.columns());
  Effort effort{20 + 2 * width + lines.registers + width * stencil.columns(),
                rounds * (lines.instructions + 18 * stencil.lines()) + 14 * stencil.rows_out()};
  if (!tile.whole) {
    effort.registers += 6 + tile.pixels + 2 * width;
    effort.instructions += rounds * (1 + width) * stencil.lines() * stencil.columns() + 2.0 * pixels_out;
  }
  if (problem.convolution != nullptr) {
    const Effort epilogue =
        strip_effort(problem.context, *problem.convolution, tile.channels, stencil.rows_out(), tile.pixels);
    effort.registers += ring + epilogue.registers + (tile.resident ? weights : 8);
    effort.instructions += rounds * (products + (tile.resident ? 0 : weights / 2.0)) + epilogue.instructions;
  }
  if (problem.held) {
    const Effort held = strip_effort(problem.context, *problem.held, tile.channels, stencil.rows_out(), tile.pixels);
    effort.registers += ring + held.registers + weights;
    effort.instructions += products + held.instructions + static_cast<double>(ring);
  }
  return effort;
}

/// So that no window reaches from one image into the next.
std::pair<Stack, Stack> stacks_of(const DepthwiseProblem& problem, const DepthwiseTile& tile) {
  const Extent in = make_extent(problem.source.shape);
  const Extent out = make_extent(problem.output);
  const Taps h = Stencil(problem.window, tile, problem.group).h;
  int64_t steps = ceil_div(out.height, h.divisor);
  if (tile.slides) {
    const int64_t last = (out.height - int64_t{1}) * h.stride + std::max(0, (h.size - 1) * h.dilation) + h.offset;
    const int64_t lines = std::max<int64_t>(in.height - std::min(0, h.corner()), floor_div(last, h.divisor) + 1);
    steps = std::max(steps, ceil_div(lines, h.stride));
  }
  const auto stack = [&](const Extent& extent, int64_t period) {
    return Stack{make_divisor(period), extent.height, extent.width, to_index(period * out.images)};
  };
  return {stack(in, steps * h.stride), stack(out, steps * h.divisor)};
}

/// The threads along the channels. Idle ones cost time, and so do blocks that share a sector or a line of the cache.
int64_t choose_across(const DepthwiseProblem& problem, const DepthwiseTile& tile) {
  const Stencil stencil(problem.window, tile, problem.group);
  const int64_t vectors = channels(problem.output) / tile.channels;
  // Stores into planes fill their sectors only if a warp's threads lie along a row.
  const auto is_planar = [](const Store& store) { return !store.strides.empty() && store.strides.back() > 1; };
  if (problem.convolution != nullptr && std::ranges::any_of(problem.convolution->stores, is_planar)) return 1;
  const int64_t bytes = int64_t{tile.channels} * size_of(problem.dtype);
  int64_t best = 1;
  double least = INFINITY;
  for (int64_t across = 1; across <= std::min<int64_t>(vectors, kDepthwiseThreads / 2); ++across) {
    if (shared_bytes(stencil, problem, tile.channels, across) > kMostWeightBytes) break;
    const int64_t down = kDepthwiseThreads / across;
    const double threads =
        static_cast<double>(ceil_div(vectors, across) * kDepthwiseThreads) / static_cast<double>(down);
    const double split = across == vectors ? 0 : (across * bytes % 32 == 0 ? 8.0 : 32.0) / (across * bytes);
    const double cost = threads * (1 + split + static_cast<double>(across) / 900);
    if (cost >= least) continue;
    least = cost;
    best = across;
  }
  return best;
}

/// Cuts the rows into ranges. Each pays for the steps that fill its ring, unless it starts with an image.
Candidate cover(DepthwiseCover tile, const DepthwiseProblem& problem, int64_t bytes) {
  const Hardware& hardware = problem.context.hardware;
  const Stencil stencil(problem.window, tile, problem.group);
  const Effort effort = step_effort(problem, tile);
  const auto [input, output] = stacks_of(problem, tile);
  const int64_t across = choose_across(problem, tile);
  const int64_t down = kDepthwiseThreads / across;
  const int64_t column_blocks = ceil_div(channels(problem.output) / tile.channels, across);
  const int64_t rounds = problem.convolution != nullptr ? 1 : stencil.rounds;
  const int64_t strips = ceil_div(output.width, int64_t{tile.pixels} * stencil.spacing()) * stencil.spacing();
  const int64_t resident =
      std::min({int64_t{4}, kRegisterFile / kDepthwiseThreads / round_up(effort.registers, 8),
                hardware.shared_bytes / int64_t{shared_bytes(stencil, problem, tile.channels, across)}});
  tile.blocks_per_multiprocessor = to_index(resident);

  const bool has_parts = problem.held || !problem.convolution->reductions.empty();
  const int64_t one_wave = std::max<int64_t>(1, resident * hardware.multiprocessors / (column_blocks * rounds));
  const int64_t most_blocks = has_parts ? std::min(one_wave, problem.context.max_parts) : one_wave;
  const int64_t period = output.period.value / stencil.rows_out();
  const int64_t all_steps = output.rows / stencil.rows_out();
  const double real = tile.slides ? std::min(1.0, static_cast<double>(input.height) / input.period.value) : 1;
  const double memory = static_cast<double>(bytes) / (hardware.bytes_per_cycle * hardware.multiprocessors);

  // A strided dgrad makes many outputs for each product, and one channel's stores are only two bytes each.
  const double stalls = tile.channels == 1 && stencil.w.divisor > 1 ? 1.9 : 1.4;

  double best = INFINITY;
  const auto consider = [&](int64_t steps) {
    const int64_t count = strips * ceil_div(all_steps, steps);
    const int64_t row_blocks = std::min(most_blocks, ceil_div(count, down));
    const double filling = (stencil.ring() - 1.0) / stencil.rows_out() * (steps % period == 0 ? 0.2 : 0.9);
    const double walked = static_cast<double>(ceil_div(count, row_blocks * down)) *
                          (static_cast<double>(steps) * (0.2 + 0.8 * real) + filling + 1);
    const int64_t blocks = row_blocks * column_blocks * rounds;
    const auto warps = static_cast<double>(ceil_div(blocks, hardware.multiprocessors));
    const double waiting = 700.0 * (problem.convolution != nullptr ? stencil.rounds : 1);
    const double cycles = overlapped({walked * effort.instructions * warps * stalls, walked * waiting, memory});
    if (cycles >= best) return;
    best = cycles;
    tile.walks = {.input = input,
                  .output = output,
                  .column_blocks = make_divisor(column_blocks),
                  .threads_across = make_divisor(across),
                  .strips = make_divisor(strips),
                  .threads_down = to_index(down),
                  .row_blocks = to_index(row_blocks),
                  .count = to_index(count),
                  .range = to_index(steps * stencil.rows_out()),
                  .channels = to_index(channels(problem.output))};
  };
  for (const int64_t turns : {1, 2, 3}) {
    const int64_t steps = ceil_div(all_steps, std::max<int64_t>(1, turns * most_blocks * down / strips));
    consider(steps);
    consider(round_up(steps, period));
  }
  const char* kind = problem.convolution == nullptr ? "wgrad" : problem.window.transposed ? "dgrad" : "conv";
  const bool is_both = problem.convolution != nullptr && problem.held;
  return {fmt::format("depthwise_{}_{}x{}{}{}{}", kind, tile.channels, tile.pixels, tile.slides ? "" : "_rows",
                      tile.resident ? "_resident" : "", is_both ? "_wgrad" : ""),
          best, tile};
}

bool fits(const DepthwiseProblem& problem, const DepthwiseTile& tile) {
  const StaticWindow& window = problem.window;
  // Beyond these no tile has the registers, and a `Stencil` would overflow.
  const auto is_modest = [](const Taps& taps) {
    return std::max({taps.size, taps.stride, taps.divisor}) <= kMostRegisters && Stencil::distance(taps) < 1 << 16;
  };
  if (!is_modest(window.d) || !is_modest(window.h) || !is_modest(window.w) || problem.group.inputs > 64) return false;
  const Stencil stencil(window, tile, problem.group);
  const auto has_few_loads = [](const Kernel* kernel) { return kernel == nullptr || sources(*kernel).size() < 64; };
  if (!std::ranges::all_of(std::array{problem.convolution, &problem.source, problem.held ? &*problem.held : nullptr},
                           has_few_loads))
    return false;
  if (problem.convolution != nullptr && problem.held && stencil.rounds > 1) return false;
  return int64_t{stencil.rounds} * stencil.taps() * tile.channels * 4 < kMostWeightBytes - 32 &&
         (!tile.resident || (problem.convolution != nullptr && stencil.rounds == 1)) &&
         step_effort(problem, tile).registers <= kMostRegisters;
}

DepthwiseTile least_tile(const DepthwiseProblem& problem) {
  return {.channels = 1, .pixels = problem.window.w.divisor, .slides = problem.convolution != nullptr && problem.held};
}

}  // namespace

int shared_bytes(const Stencil& stencil, const DepthwiseProblem& problem, int channels, int64_t threads_across) {
  const int64_t weights = problem.convolution != nullptr ? threads_across * stencil.weight_pitch(channels) : 0;
  return 4 * to_index(std::max<int64_t>(weights, int64_t{kDepthwiseExchange} * kDepthwiseThreads));
}

bool has_depthwise_tile(const DepthwiseProblem& problem) { return fits(problem, least_tile(problem)); }

std::vector<Candidate> depthwise_candidates(const DepthwiseProblem& problem, int64_t bytes) {
  const Taps& w = problem.window.w;
  const int64_t width = as_volume(problem.output).w;
  std::vector<Candidate> candidates;
  const auto add = [&](DepthwiseTile tile) {
    const int64_t spanned = int64_t{tile.pixels} * Stencil(problem.window, tile, problem.group).spacing();
    tile.whole = width % spanned == 0 && (width - 1) * w.stride / w.divisor < as_volume(problem.source.shape).w;
    if (!fits(problem, tile)) return false;
    candidates.push_back(cover({tile}, problem, bytes));
    return true;
  };
  for (const int count : {4, 2, 1}) {
    const bool is_one_to_one = problem.group.inputs * problem.group.outputs == 1;
    if (channels(problem.output) % count != 0 || (count > 1 && !is_one_to_one)) continue;
    for (const int pixels : {4, 7, 8, 14}) {
      if (pixels % w.divisor != 0 || (pixels == 14 && w.divisor == 1)) continue;
      bool slides = false;
      for (const bool resident : {true, false}) {
        slides |= add({.channels = count, .pixels = pixels, .slides = true, .resident = resident});
      }
      if (!slides) add({.channels = count, .pixels = pixels});
    }
  }
  if (candidates.empty()) add(least_tile(problem));
  return candidates;
}

}  // namespace spotweld::cuda
