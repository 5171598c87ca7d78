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
#include "api/weights_file.hpp"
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

using Bytes = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

/// `tensors` has the type, the shape and the row-major elements of each input that the plan is to hold.
Handle compile_with(const Recording& self, std::string_view device,
                    const std::map<std::string, std::tuple<std::string, Shape, Bytes>>& tensors) {
  std::vector<Record> records = self.records();
  const nb::gil_scoped_release unlocked;
  auto weights = tensors.empty() ? nullptr : std::make_shared<Weights>();
  for (const auto& [name, tensor] : tensors) {
    const auto& [dtype, shape, bytes] = tensor;
    (*weights)[name] =
        make_weight(name, parse_dtype(dtype), shape, {reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }
  return {Compiled::make(std::move(records), {.target = Target(device), .weights = std::move(weights)})};
}

Handle unpickle(std::string_view json, std::string_view device, const nb::bytes& safetensors) {
  const std::string_view bytes(safetensors.c_str(), safetensors.size());
  const nb::gil_scoped_release unlocked;
  File file = from_json(json);
  std::shared_ptr<const Weights> weights = parse_weights(bytes, file);
  return {Compiled::from_file(std::move(file), device, std::move(weights))};
}

nb::bytes safetensors(const Handle& self) {
  const std::string bytes = self.plan->weights() != nullptr ? to_safetensors(*self.plan->weights()) : "";
  return nb::bytes(bytes.data(), bytes.size());
}

auto to_rows(const std::vector<Record>& records) {
  std::vector<std::tuple<std::string, std::vector<int>, Attributes>> rows;
  rows.reserve(records.size());
  for (const Record& record : records) rows.emplace_back(record.op, record.operands, record.attributes);
  return rows;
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
      .def_static("from_json", &unpickle, "json"_a, "device"_a, "safetensors"_a = nb::bytes(""))
      .def(
          "save", [](const Handle& self, const Path& path) { self.plan->save(path); }, Unlocked())
      .def("to_safetensors", &safetensors)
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
      .def("compile_with", &compile_with, "device"_a, "weights"_a)
      .def_prop_ro("records", [](const Recording& self) { return to_rows(self.records()); })
      .def("__str__", &Recording::to_string);
}

}  // namespace spotweld::api
