// What `Graph`, `Plan` and `fuse` stand on.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "api/compiled.hpp"
#include "base/check.hpp"
#include "bindings.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace spotweld::api {
namespace {

using Unlocked = nb::call_guard<nb::gil_scoped_release>;

/// Python holds plans through this, so that dropping one on any thread never needs the interpreter.
struct Handle {
  Compiled::Pointer plan;
};

std::vector<void*> to_pointers(const std::vector<std::uintptr_t>& addresses) {
  std::vector<void*> pointers(addresses.size());
  std::ranges::transform(addresses, pointers.begin(), [](auto address) { return std::bit_cast<void*>(address); });
  return pointers;
}

auto to_rows(const std::vector<TensorInfo>& infos) {
  std::vector<std::tuple<std::string, Shape, std::string, Strides, std::size_t, bool>> rows;
  rows.reserve(infos.size());
  for (const TensorInfo& x : infos) rows.emplace_back(x.name, x.shape, x.dtype, x.strides, x.bytes, x.is_scalar);
  return rows;
}

/// What keeps a DLPack array alive; its address, shape and strides; and its type's code and bits.
auto read_dlpack(const nb::object& capsule) {
  using Array = nb::ndarray<nb::ro>;
  Array x;
  if (!nb::try_cast(capsule, x, false) || !x.is_valid())
    fail("expected an unused DLPack capsule of version 1 or earlier, got {}", nb::repr(capsule).c_str());
  const nb::object owner = nb::capsule(new Array(x), [](void* held) noexcept { delete static_cast<Array*>(held); });
  return std::tuple(owner, std::bit_cast<std::uintptr_t>(x.data()), Shape(x.shape_ptr(), x.shape_ptr() + x.ndim()),
                    Strides(x.stride_ptr(), x.stride_ptr() + x.ndim()), x.dtype().code,
                    x.dtype().bits * x.dtype().lanes);
}

Handle compile(const Recording& self, std::string_view device, int64_t workspace_limit, bool shares_gpu) {
  std::vector<Record> records = self.records();  // Another thread may add to the graph once the lock is gone.
  const nb::gil_scoped_release unlocked;
  return {
      std::make_shared<Compiled>(std::move(records), Compiled::Settings{Target(device, shares_gpu), workspace_limit})};
}

Handle variant(const Handle& self, const std::vector<std::uintptr_t>& addresses, const std::vector<Strides>& strides) {
  return {self.plan->variant(to_pointers(addresses), strides)};
}

void run(const Handle& self, const std::vector<std::uintptr_t>& addresses, const std::vector<double>& scalars,
         std::uintptr_t workspace, std::size_t bytes, std::uintptr_t stream) {
  self.plan->run(to_pointers(addresses), scalars, {std::bit_cast<std::byte*>(workspace), bytes},
                 std::bit_cast<void*>(stream));
}

}  // namespace

void bind_interface(nb::module_& m) {
  using Path = std::filesystem::path;
  m.def("read_dlpack", &read_dlpack, "capsule"_a.none());
  nb::class_<Handle>(m, "Compiled")
      .def_static(
          "load", [](const Path& path, std::string_view device) { return Handle{Compiled::load(path, device)}; },
          Unlocked())
      .def_static(
          "from_json",
          [](std::string_view json, std::string_view device) {
            return Handle{Compiled::from_file(from_json(json), device)};
          },
          Unlocked())
      .def(
          "save", [](const Handle& self, const Path& path) { write_file(path, self.plan->to_file()); }, Unlocked())
      .def("to_json", [](const Handle& self) { return to_json(self.plan->to_file()); })
      .def_prop_ro("device", [](const Handle& self) { return self.plan->device(); })
      .def_prop_ro("inputs", [](const Handle& self) { return to_rows(self.plan->inputs()); })
      .def_prop_ro("outputs", [](const Handle& self) { return to_rows(self.plan->outputs()); })
      .def_prop_ro("updated", [](const Handle& self) { return self.plan->updated(); })
      .def_prop_ro("workspace_bytes", [](const Handle& self) { return self.plan->workspace_bytes(); })
      .def_prop_ro("executable", [](const Handle& self) { return &self.plan->executable(); })
      .def(
          "autotuned", [](const Handle& self) { return Handle{self.plan->autotuned()}; }, Unlocked())
      .def("variant", &variant, Unlocked())
      .def("run", &run, Unlocked())
      .def("__str__", [](const Handle& self) { return self.plan->to_string(); });

  nb::class_<Recording>(m, "Recording")
      .def(nb::init<>())
      .def_static("load", &Recording::load)
      .def("save", &Recording::save)
      .def(
          "add",
          [](Recording& self, std::string op, std::vector<int> operands, Attributes attributes, std::string label) {
            return self.add({std::move(op), std::move(operands), std::move(attributes), std::move(label)});
          },
          "op"_a, "operands"_a, "attributes"_a, "label"_a = "")
      .def("shape", &Recording::shape)
      .def("dtype", &Recording::dtype)
      .def("compile", &compile, "device"_a, "workspace_limit"_a = -1, "shares_gpu"_a = false)
      .def("__str__", &Recording::to_string);
}

}  // namespace spotweld::api
