#include "cuda/codegen/launch.hpp"

#include <bit>
#include <limits>

#include "base/check.hpp"

namespace spotweld::cuda {

void Context::set_parts(BufferId buffer, int64_t parts, Route merge) {
  layouts[buffer] = {.parts = to_index(parts), .merge = merge};
  int64_t& bytes = plan.buffers[buffer].bytes;
  // The plan has a mean and a variance; a part has a count as well.
  bytes = (merge == Route::kMean ? bytes / 2 * 3 : bytes) * parts;
}

void Context::set_parts(const Kernel& kernel, int64_t parts) {
  for (const Reduction& reduction : kernel.reductions) {
    if (kernel.direct) continue;
    const Op op = reduction.op;
    set_parts(reduction.buffer, parts,
              op == Op::Sum   ? Route::kSum
              : op == Op::Max ? Route::kMax
              : op == Op::Min ? Route::kMin
                              : Route::kMean);
  }
}

int store_of(const Kernel& kernel, BufferId buffer) {
  const auto store = std::ranges::find(kernel.stores, buffer, &Store::buffer);
  return store == kernel.stores.end() || !store->strides.empty() ? -1 : static_cast<int>(store - kernel.stores.begin());
}

bool is_result_of(const Kernel& kernel, const Access& access, const Shape& shape) {
  return store_of(kernel, access.buffer) >= 0 && access.offset == 0 && is_dense(access, shape) &&
         rows(shape) == rows(kernel.shape) && channels(shape) == channels(kernel.shape);
}

bool has_other_readers(const KernelPlan& plan, BufferId buffer) {
  if (buffer < plan.externals) return true;
  int count = 0;
  const std::vector<BufferId> own{buffer};
  for_each_kernel(plan, [&](const Kernel& kernel) { count += count_reads(kernel, own); });
  return count > 1;
}

void check_fits_index(int64_t count) {
  constexpr int64_t kLimit = std::numeric_limits<int>::max() - (1 << 16);
  check(count <= kLimit, "cuda: a tensor has {} rows or channels; the limit is {}", count, kLimit);
}

int to_index(int64_t count) {
  check_fits_index(count);
  return static_cast<int>(count);
}

Divisor make_divisor(int64_t value) {
  const int divisor = to_index(value);
  const unsigned shift = 31 + std::bit_width(static_cast<unsigned>(divisor - 1));
  return {divisor, static_cast<unsigned>(ceil_div(int64_t{1} << shift, divisor)), shift};
}

Extent make_extent(const Shape& image) {
  check_fits_index(rows(image));
  const auto [n, d, h, w, c] = as_volume(image);
  return {to_index(n * d), to_index(h), to_index(w)};
}

StaticWindow static_window(const Term& term) {
  const auto taps = [&](const WindowAxis& axis) -> Taps {
    const int size = to_index(axis.size);
    const int stride = to_index(axis.stride);
    const int dilation = to_index(axis.dilation);
    const int before = to_index(axis.before);
    return term.transposed ? Taps{size, 1, -dilation, before, stride} : Taps{size, stride, dilation, -before, 1};
  };
  const auto [d, h, w] = as_volume(term.window);
  const bool is_matrix = term.window.empty();
  return {taps(h), taps(w), term.transposed && !term.swapped, is_matrix, is_matrix ? 2 : length(term.window), taps(d)};
}

std::string_view type_name(DType dtype) {
  constexpr std::array kNames{"bool",       "u8",      "i8",       "int",   "i64",   "Float8E4M3",
                              "Float8E5M2", "Float16", "BFloat16", "float", "double"};
  return kNames[static_cast<int>(dtype)];
}

std::string to_source(const StaticWindow& window) {
  const auto taps = [](const Taps& t) {
    return fmt::format("{{.size = {}, .stride = {}, .dilation = {}, .offset = {}, .divisor = {}}}", t.size, t.stride,
                       t.dilation, t.offset, t.divisor);
  };
  return fmt::format("StaticWindow{{.h = {}, .w = {}, .transposed = {}, .is_matrix = {}{}{}}}", taps(window.h),
                     taps(window.w), window.transposed, window.is_matrix,
                     window.rank == 2 ? "" : fmt::format(", .rank = {}", window.rank),
                     window.rank == 3 ? ", .d = " + taps(window.d) : "");
}

Launch make_launch(const LaunchShape& shape, Arguments arguments, const Instance& instance) {
  const auto& [name, header, definitions, type, body, blocks] = instance;
  const std::string kernel =
      type.empty()
          ? ""
          : fmt::format("using Kernel = {};\nstatic_assert(sizeof(Kernel::Shared) <= {});\n", type, shape.shared_bytes);
  std::string text = fmt::format(R"(#include "{}"
using namespace spotweld::cuda;

{}{}static_assert(sizeof(Arguments) == {});
{}
extern "C" __global__ __launch_bounds__({}, {}) void spotweld_{}(const __grid_constant__ Arguments args) {{
  {};
}}
)",
                                 header, definitions, arguments.definition("Arguments"), arguments.size(), kernel,
                                 shape.threads, blocks, name, body);
  return {{"spotweld_" + name, std::move(text)}, shape, std::move(arguments)};
}

}  // namespace spotweld::cuda
