// The core's own ops, with axes in memory order. Only the tests of the planner and the kernels call these.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "graph/ops.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace spotweld {
namespace {

/// A tensor that keeps its graph alive.
struct Handle : Tensor {
  Handle(Tensor tensor) : Tensor(tensor), owner(nb::find(tensor.graph)) {}  // NOLINT(google-explicit-constructor)
  nb::object owner;
};

/// A `Window` is an array, which would convert to a list.
struct WindowHandle {
  Window window;
};

using Handles = std::vector<Handle>;
using Optional = std::optional<Handle>;
using Pair = std::array<int64_t, 2>;

std::vector<Tensor> tensors(const Handles& handles) { return {handles.begin(), handles.end()}; }
Tensor or_null(const Optional& handle) { return handle ? Tensor(*handle) : Tensor{}; }
std::optional<DType> or_none(std::optional<std::string_view> dtype) {
  return dtype ? std::optional(parse_dtype(*dtype)) : std::nullopt;
}

void bind_types(nb::module_& m) {
  nb::class_<Handle>(m, "Tensor")
      .def_prop_ro("shape", [](const Handle& x) { return x->shape; })
      .def_prop_ro("dtype", [](const Handle& x) { return name(x->dtype); });

  nb::class_<WindowHandle>(m, "Window")
      .def(
          "__init__",
          [](WindowHandle* self, Pair size, Pair stride, Pair dilation, Pair before, Pair after) {
            const auto axis = [&](int i) { return WindowAxis{size[i], stride[i], dilation[i], before[i], after[i]}; };
            new (self) WindowHandle{{axis(0), axis(1)}};
          },
          "size"_a = Pair{1, 1}, "stride"_a = Pair{1, 1}, "dilation"_a = Pair{1, 1}, "before"_a = Pair{},
          "after"_a = Pair{});

  nb::class_<Graph>(m, "Graph")
      .def(nb::init<>())
      .def(
          "input",
          [](Graph& graph, const std::string& name, const Shape& shape, std::string_view dtype, const Strides& strides,
             bool aligned) -> Handle { return graph.input(name, shape, parse_dtype(dtype), strides, aligned); },
          "name"_a, "shape"_a, "dtype"_a, "strides"_a = Strides{}, "aligned"_a = true)
      .def("constant", [](Graph& graph, double value) -> Handle { return graph.constant(value); })
      .def(
          "output",
          [](Graph& graph, const std::string& name, const Handle& value, int segment, const Strides& strides) {
            graph.output(name, value, segment, strides);
          },
          "name"_a, "value"_a, "segment"_a = 0, "strides"_a = Strides{})
      .def("update", [](Graph& graph, const Handle& input, const Handle& value) { graph.update(input, value); })
      .def("mark_fleeting", &Graph::mark_fleeting)
      .def("set_label", &Graph::set_label)
      .def("index", [](Graph& graph, const Shape& shape, int axis) -> Handle { return graph.index(shape, axis); });
}

void bind_ops(nb::module_& m) {
  m.def(
      "pointwise",
      [](std::string_view op, const Handles& args, std::optional<std::string_view> dtype) -> Handle {
        return pointwise(parse_pointwise(op), tensors(args), or_none(dtype));
      },
      "op"_a, "args"_a, "dtype"_a = nb::none());
  m.def("cast", [](const Handle& x, std::string_view dtype) -> Handle { return cast(x, parse_dtype(dtype)); });
  m.def("reshape", [](const Handle& x, const Shape& shape) -> Handle { return reshape(x, shape); });
  m.def("transpose", [](const Handle& x, const std::vector<int>& axes) -> Handle { return transpose(x, axes); });
  m.def("pad",
        [](const Handle& x, const Shape& before, const Shape& after) -> Handle { return pad(x, before, after); });
  m.def(
      "conv",
      [](const Handle& x, const Handle& w, const WindowHandle& by, int64_t groups) -> Handle {
        return conv(x, w, by.window, groups);
      },
      "x"_a, "w"_a, "window"_a = WindowHandle{}, "groups"_a = 1);
  m.def(
      "max_pool",
      [](const Handle& x, const WindowHandle& by, bool ceil_mode) -> Handle {
        return max_pool(x, by.window, ceil_mode);
      },
      "x"_a, "window"_a, "ceil_mode"_a = false);
  m.def(
      "avg_pool",
      [](const Handle& x, const WindowHandle& by, bool ceil_mode, bool count_padding) -> Handle {
        return avg_pool(x, by.window, ceil_mode, count_padding);
      },
      "x"_a, "window"_a, "ceil_mode"_a = false, "count_padding"_a = true);
  m.def(
      "batch_norm",
      [](const Handle& x, const Optional& gain, const Optional& bias, double eps) {
        const auto [y, batch] = batch_norm(x, or_null(gain), or_null(bias), eps);
        return std::tuple<Handle, Handle, Handle>{y, batch.mean, batch.variance};
      },
      "x"_a, "gain"_a.none(), "bias"_a.none(), "eps"_a);
  m.def(
      "sync_norm",
      [](const Handle& x, const Optional& gain, const Optional& bias, double eps, int ranks, int tag, bool average) {
        const auto [y, batch, count] = sync_norm(x, or_null(gain), or_null(bias), eps, {ranks, tag, average});
        return std::tuple<Handle, Handle, Handle, Handle>{y, batch.mean, batch.variance, count};
      },
      "x"_a, "gain"_a.none(), "bias"_a.none(), "eps"_a, "ranks"_a, "tag"_a, "average_gradients"_a);
  m.def(
      "frozen_norm",
      [](const Handle& x, const Optional& gain, const Optional& bias, const Handle& mean, const Handle& variance,
         double eps, std::optional<std::string_view> dtype) -> Handle {
        return frozen_norm(x, or_null(gain), or_null(bias), {mean, variance}, eps, or_none(dtype));
      },
      "x"_a, "gain"_a.none(), "bias"_a.none(), "mean"_a, "variance"_a, "eps"_a, "dtype"_a = nb::none());
  m.def("gradient", [](const Handle& x, const Handles& outputs, const Handles& seeds) -> Handle {
    return gradient(x, tensors(outputs), tensors(seeds));
  });
  m.def("sum", [](const Handle& x, int begin, int end) -> Handle { return sum(x, {begin, end}); });
  m.def("max", [](const Handle& x, const Axes& axes) -> Handle { return reduce(Reduce::Max, x, axes); });
  m.def("dgrad", [](const Handle& dy, const Handle& w, const WindowHandle& by, const Shape& shape) -> Handle {
    return dgrad(dy, w, by.window, shape);
  });
  m.def("matmul", [](const Handle& a, const Handle& b) -> Handle { return matmul(a, b); });
}

}  // namespace

void bind_graph(nb::module_& m) {
  bind_types(m);
  bind_ops(m);
}

}  // namespace spotweld
