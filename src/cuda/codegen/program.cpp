#include "cuda/codegen/program.hpp"

#include <limits>

#include "base/check.hpp"

namespace spotweld::cuda {
namespace {

/// Each new size generates all its programs again, and parsing formats would take most of that time.
template <class... Parts>
void append(std::string& text, const Parts&... parts) {
  const auto add = [&]<class Part>(const Part& part) {
    if constexpr (std::is_integral_v<Part>) {
      const fmt::format_int digits(part);
      text.append(digits.data(), digits.size());
    } else {
      text += part;
    }
  };
  (add(parts), ...);
}

template <class... Parts>
std::string text_of(const Parts&... parts) {
  std::string text;
  append(text, parts...);
  return text;
}

/// Whether something holds of an access's strides and of each guard's steps.
template <class Test>
bool all_steps(const Access& access, Test test) {
  return test(access.strides) &&
         std::ranges::all_of(access.guards, [&](const Guard& guard) { return test(guard.coordinate.steps); });
}

bool depends_on(const Access& access, int axis) {
  return !all_steps(access, [&](const Strides& steps) { return steps[axis] == 0; });
}

/// Neighbouring axes that an access walks as one. Each costs a division, unless it is the only one.
std::vector<AxisRange> runs(const Access& access, const Shape& shape, AxisRange axes) {
  std::vector<AxisRange> result;
  for (int axis = axes.begin; axis < axes.end; ++axis) {
    if (shape[axis] == 1) continue;
    const auto continues = [&](const Strides& steps) {
      return steps[result.back().end - 1] == steps[axis] * shape[axis];
    };
    if (!result.empty() && all_steps(access, continues)) {
      result.back().end = axis + 1;
    } else {
      result.push_back({axis, axis + 1});
    }
  }
  return result;
}

/// The largest offset of an element that an access hits.
int64_t reach(const Access& access, const Shape& shape) {
  int64_t offset = 0;
  for (int axis = 0; axis < length(shape); ++axis) offset += access.strides[axis] * (shape[axis] - 1);
  for (const Guard& guard : access.guards) offset += guard.stride * (guard.extent - 1);
  return offset;
}

bool is_vector(const Buffer& buffer, const Access& access, const Matrix& matrix, int width) {
  const auto column_runs = runs(access, matrix.shape, {matrix.split, length(matrix.shape)});
  if (width == 1 || column_runs.empty() || !buffer.aligned || access.offset % width != 0) return false;
  const auto [begin, end] = column_runs.back();
  const auto keeps_alignment = [&](int64_t stride) { return stride % width == 0; };
  int64_t stride = access.strides[end - 1];
  for (const auto& [coordinate, extent, own] : access.guards) {
    // A vector must hit or miss as a whole.
    const auto& steps = coordinate.steps;
    const bool cuts_between = coordinate.divisor == 1 && keeps_alignment(coordinate.offset) &&
                              keeps_alignment(extent) &&
                              std::all_of(steps.begin(), steps.begin() + begin, keeps_alignment);
    if (steps[end - 1] == 0 ? !keeps_alignment(own) : steps[end - 1] != 1 || !cuts_between) return false;
    stride += steps[end - 1] * own;
  }
  return stride == 1 && product(matrix.shape, begin, end) % width == 0 &&
         std::all_of(access.strides.begin(), access.strides.begin() + begin, keeps_alignment);
}

/// `otherwise` is the type of a port without a buffer.
std::string port(const Context& context, BufferId buffer, Route route, std::string_view otherwise) {
  constexpr std::array kRoutes{"Element", "Vector", "Tile", "Column", "ColumnVector", "Handed",        "SplitSum",
                               "Sum",     "Max",    "Min",  "Mean",   "Variance",     "VarianceOfLast"};
  const std::string_view type = buffer < 0                             ? otherwise
                                : context.plan.buffers[buffer].is_bits ? "Bit"
                                                                       : type_name(context.plan.buffers[buffer].dtype);
  return text_of("Port<", type, ", Route::k", kRoutes[static_cast<int>(route)], ">");
}

bool moves_as_vector(const Context& context, const Access& access, const Matrix& matrix, int width) {
  return access.buffer >= 0 && (context.plan.buffers[access.buffer].is_bits ||
                                is_vector(context.plan.buffers[access.buffer], access, matrix, width));
}

Route load_route(const Context& context, const Access& access, const Matrix& matrix, int width) {
  if (access.buffer >= 0 && context.plan.buffers[access.buffer].partial) {
    return access.offset == 0 ? context.layouts[access.buffer].merge : Route::kVariance;
  }
  bool by_row = access.buffer >= 0 && context.plan.buffers[access.buffer].is_bits;
  for (int axis = matrix.sliced; axis < matrix.split; ++axis) by_row |= depends_on(access, axis);
  if (moves_as_vector(context, access, matrix, width)) return by_row ? Route::kVector : Route::kColumnVector;
  return by_row ? Route::kElement : Route::kColumn;
}

}  // namespace

std::optional<Access> flattened(const Access& access, const Matrix& matrix) {
  const auto strides = reshape_strides(matrix.shape, access.strides, {matrix.rows(), matrix.columns()});
  if (!strides || !access.guards.empty()) return {};
  return Access{access.buffer, access.offset, *strides};
}

std::vector<Access> sources(const Kernel& kernel) {
  std::vector<Access> all = kernel.program.loads;
  for (const int axis : kernel.program.indices) {
    all.push_back({.strides = Strides(kernel.shape.size())});
    all.back().strides[axis] = kernel.shape[axis] > 1 ? 1 : 0;
  }
  return all;
}

bool has_image_loads(const Kernel& kernel) {
  return kernel.shape.size() > 2 && std::ranges::any_of(kernel.program.loads, [&](const Access& load) {
           const auto varies = [&](int axis) { return depends_on(load, axis); };
           return varies(0) && std::ranges::none_of(AxisRange{1, length(kernel.shape) - 1}.axes(), varies);
         });
}

bool tiles_by_image(const Kernel& kernel) {
  const int64_t batches = std::get<Convolution>(kernel.core).products[0].batches;
  const bool wastes_little = batches == 1 ? has_large_images(kernel.shape) : batches == kernel.shape[0];
  return kernel.reduced.begin > 0 || (wastes_little && has_image_loads(kernel));
}

Routes routes_of(const Context& context, const Kernel& kernel, const Matrix& matrix, int width) {
  Routes routes;
  BufferId last = -1;
  for (const Access& source : sources(kernel)) {
    const Route route = load_route(context, source, matrix, width);
    routes.loads.push_back(route == Route::kVariance && source.buffer == last ? Route::kVarianceOfLast : route);
    last = source.buffer;
  }
  for (const Store& store : kernel.stores) {
    routes.stores.push_back(moves_as_vector(context, destination(kernel, store), matrix, width) ? Route::kVector
                                                                                                : Route::kElement);
  }
  return routes;
}

ProgramCode::ProgramCode(const Context& context, const Kernel& kernel, Matrix matrix, const Routes& routes)
    : plan_(context.plan), kernel_(kernel), matrix_(std::move(matrix)) {
  const Program& program = kernel.program;
  std::vector<std::string> loads;
  std::vector<std::string> stores;
  std::vector<std::string> reductions;
  std::vector<std::string_view> finals;
  std::string locations;
  const auto add_port = [&](std::vector<std::string>& ports, const Access& access, Route route,
                            std::string_view otherwise) {
    const bool is_bits = access.buffer >= 0 && context.plan.buffers[access.buffer].is_bits;
    if (route != Route::kTile && route < Route::kHanded && !is_bits) {
      append(locations, "    if constexpr (I == ", loads.size() + stores.size(), ") {\n", locate(access), "    }\n");
    }
    ports.push_back(port(context, access.buffer, route, otherwise));
  };
  for (const Access& source : sources(kernel)) add_port(loads, source, routes.loads[loads.size()], "Index");
  for (const Store& store : kernel.stores)
    add_port(stores, destination(kernel, store), routes.stores[stores.size()], "Real");
  for (const auto& [op, value, buffer] : kernel.reductions) {
    reductions.emplace_back(op == Op::Sum   ? "Sum<Real>"
                            : op == Op::Max ? "Max<Real>"
                            : op == Op::Min ? "Min<Real>"
                                            : "Moments<Real>");
    if (kernel.direct) finals.push_back(type_name(plan_.buffers[buffer].dtype));
  }

  add_fields();
  types_ = fmt::format(R"(
  using Real = {};
  using Loads = List<{}>;
  using Stores = List<{}>;
  using Reductions = List<{}>;
  using Finals = List<{}>;
  static constexpr int kCoreResults = {};
)",
                       type_name(kernel.real), fmt::join(loads, ", "), fmt::join(stores, ", "),
                       fmt::join(reductions, ", "), fmt::join(finals, ", "), program.core_results);
  functions_ = fmt::format(R"(
  template <int I>
  __forceinline__ Location locate(int row, int column) const {{
{}  }}

  __forceinline__ void run(const Real* in, Real* out) const {{
{}  }}
)",
                           locations, run());
}

void ProgramCode::add_fields() {
  fields.add("rows", to_index(matrix_.rows()));
  fields.add("columns", to_index(matrix_.columns()));
  for (const Access& load : kernel_.program.loads) {
    const Buffer& buffer = plan_.buffers[load.buffer];
    fields.add_pointer("const void", "loads[]", load.buffer, buffer.partial ? 0 : load.offset * size_of(buffer.dtype));
  }
  for (const auto& [value, buffer, strides, offset] : kernel_.stores)
    fields.add_pointer("void", "stores[]", buffer, offset == 0 ? 0 : offset * size_of(plan_.buffers[buffer].dtype));
  for (const Reduction& reduction : kernel_.reductions) fields.add_pointer("void", "partials[]", reduction.buffer);
  for (const int64_t number : numbers_) fields.add("i64", "numbers[]", number);
  for (const int scalar : kernel_.program.scalars) fields.add_scalar("Real", "constants[]", scalar, kernel_.real);
  for (const double constant : kernel_.program.constants) {
    kernel_.real == DType::Float64 ? fields.add("Real", "constants[]", constant)
                                   : fields.add("Real", "constants[]", static_cast<float>(constant));
  }
  for (const auto& [begin, end] : divisors_) fields.add("divisors[]", make_divisor(product(matrix_.shape, begin, end)));
}

std::string ProgramCode::locate(const Access& access) {
  std::string text;
  std::vector<int> axes;  // The last axis of each run that matters, whose coordinate is `i<axis>`.
  const int rank = length(matrix_.shape);
  for (const auto& [index, range] :
       {std::pair("row", AxisRange{0, matrix_.split}), {"column", {matrix_.split, rank}}}) {
    const auto all = runs(access, matrix_.shape, range);
    for (const AxisRange& run : all) {
      if (!depends_on(access, run.end - 1)) continue;
      std::string value = index;
      if (run != all.back()) value = text_of(divisor({run.end, range.end}), ".divide(", value, ").quotient");
      if (run != all.front()) value = text_of(divisor(run), ".divide(", value, ").rest");
      append(text, "      const int i", axes.emplace_back(run.end - 1), " = ", value, ";\n");
    }
  }

  const std::string_view type =
      reach(access, matrix_.shape) <= std::numeric_limits<std::uint32_t>::max() ? "u32" : "i64";
  const auto times = [&](int64_t stride, const std::string& index) {
    return stride == 0 ? "" : stride == 1 ? " + " + index : text_of(" + ", type, "(", number(stride), ") * ", index);
  };
  // Guards that do not divide fold into the strides. The row's and the column's sums stay apart, so that each is
  // shared by many elements.
  Strides strides = access.strides;
  int64_t origin = 0;
  for (const auto& [coordinate, extent, stride] : access.guards) {
    if (coordinate.divisor > 1) continue;
    origin += coordinate.offset * stride;
    for (const int axis : axes) strides[axis] += coordinate.steps[axis] * stride;
  }
  std::array<std::string, 2> sums{text_of(type, "(", access.guards.empty() ? "0" : number(origin), ")"), "0"};
  for (const int axis : axes) sums[axis < matrix_.split ? 0 : 1] += times(strides[axis], text_of("i", axis));
  std::string offset = text_of("(", sums[0], ") + (", sums[1], ")");
  std::string hit = "true";
  for (int g = 0; g < length(access.guards); ++g) {
    const auto& [coordinate, extent, stride] = access.guards[g];
    constexpr int kUsualPadding = 8;  // Larger offsets tend to follow the image's size.
    const int first = to_index(std::abs(coordinate.offset)) * (coordinate.offset < 0 ? -1 : 1);
    text += std::abs(first) <= kUsualPadding ? fmt::format("      const u32 g{} = {}", g, first)
                                             : fmt::format("      const u32 g{} = u32({})", g, number(first));
    for (const int axis : axes) {
      if (coordinate.steps[axis] != 0) text += fmt::format(" + {} * i{}", coordinate.steps[axis], axis);
    }
    text += ";\n";
    // A negative coordinate wraps around, to above any extent.
    hit += fmt::format(" & (g{} < u32({}))", g, number(to_index(extent * coordinate.divisor)));
    if (coordinate.divisor == 1) continue;
    if (!coordinate.floors) hit += fmt::format(" & (g{} % {} == 0)", g, coordinate.divisor);
    offset += times(stride, fmt::format("(g{} / {})", g, coordinate.divisor));
  }
  append(text, "      return {", offset, ", bool(", hit, ")};\n");
  return text;
}

std::string ProgramCode::run() const {
  const Program& program = kernel_.program;
  std::string text;
  const auto add_value = [&](Register r) {
    const bool is_constant = r >= program.first_constant() && r < program.first_instruction();
    // A literal zero lets the compiler simplify, and no other constant is sure to stay the same from size to size.
    if (is_constant && to_number(program.constants[r - program.first_constant()]).bits == 0) {
      append(text, "0");
    } else if (r < program.first_scalar()) {
      append(text, "in[", r, "]");
    } else if (r < program.first_instruction()) {
      append(text, "constants[", r - program.first_scalar(), "]");
    } else {
      append(text, "v", r);
    }
  };

  Register result = program.first_instruction();
  for (const auto& [op, args, dtype] : program.code) {
    append(text, "    [[maybe_unused]] Real v", result, "; { const Real ");
    for (int i = 0; i < arity(op); ++i) {
      append(text, std::array{"a = ", ", b = ", ", c = "}[i]);
      add_value(args[i]);
    }
    append(text, "; v", result++, " = ");
    op == Op::Cast ? append(text, "round_to<", type_name(dtype), ">(a); }\n") : append(text, formula(op), "; }\n");
  }

  int output = 0;
  const auto add_output = [&](Register r) {
    append(text, "    out[", output++, "] = ");
    add_value(r);
    append(text, ";\n");
  };
  for (const auto& [source, buffer, strides, offset] : kernel_.stores) {
    // A store rounds by itself, two values at a time.
    const Instruction* last =
        source >= program.first_instruction() ? &program.code[source - program.first_instruction()] : nullptr;
    const bool rounds =
        last != nullptr && last->op == Op::Cast && buffer >= 0 && last->dtype == plan_.buffers[buffer].dtype;
    add_output(rounds ? last->args[0] : source);
  }
  for (const Reduction& reduction : kernel_.reductions) add_output(reduction.value);
  return text;
}

std::string ProgramCode::number(int64_t value) {
  numbers_.push_back(value);
  return text_of("numbers[", numbers_.size() - 1, "]");
}

std::string ProgramCode::divisor(AxisRange axes) {
  if (!contains(divisors_, axes)) divisors_.push_back(axes);
  return text_of("divisors[", std::ranges::find(divisors_, axes) - divisors_.begin(), "]");
}

}  // namespace spotweld::cuda
