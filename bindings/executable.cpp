#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "api/target.hpp"
#include "base/check.hpp"
#include "bindings.hpp"
#include "cpu/engine.hpp"
#include "cuda/engine.hpp"
#include "cuda/jit/nvrtc.hpp"
#include "plan/summary.hpp"
#include "planner/planner.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace spotweld {
namespace {

std::unique_ptr<Executable> pruned(const Executable& self, std::vector<BufferId> given, std::vector<BufferId> missing,
                                   std::vector<BufferId> wanted) {
  const nb::gil_scoped_release unlocked;
  auto executable = self.pruned({std::move(given), std::move(missing), std::move(wanted)});
  executable->load();
  return executable;
}

/// Each GPU step's name, source, compiler log and machine code, and a thread's bytes of stack and spills.
auto kernels(const Executable& self) {
  std::vector<std::tuple<std::string, std::string, std::string, nb::bytes, int>> all;
  for (const auto& [source, binary] : cuda::kernels(self))
    all.emplace_back(source.name, source.text, binary->log, nb::bytes(binary->cubin.data(), binary->cubin.size()),
                     binary->local_bytes);
  return all;
}

/// Where an internal buffer lies: whether in the saved block, its first byte, and the one after its last.
nb::tuple extent(const Buffer& buffer) {
  return nb::make_tuple(buffer.place == Place::Saved, buffer.offset, buffer.offset + buffer.bytes);
}

/// `pointers` follows the segment's externals. `all_gather(tag, message, result)` takes two extents.
void run(const Executable& self, int segment, const std::vector<std::uintptr_t>& pointers, std::uintptr_t saved,
         std::uintptr_t workspace, std::uintptr_t stream, nb::handle all_gather) {
  const nb::gil_scoped_release unlocked;
  const std::vector<BufferId>& used = self.externals(segment);
  check(pointers.size() == used.size(), "run: expected {} pointers, got {}", used.size(), pointers.size());
  std::vector<void*> externals(self.plan().externals);
  for (int i = 0; i < length(used); ++i) externals[used[i]] = std::bit_cast<void*>(pointers[i]);
  Memory memory{externals, std::bit_cast<void*>(saved), std::bit_cast<void*>(workspace), {}, {}};
  if (!all_gather.is_none()) {
    memory.all_gather = [&](const AllGather& step) {
      const nb::gil_scoped_acquire locked;
      const std::vector<Buffer>& buffers = self.plan().buffers;
      all_gather(step.tag, extent(buffers[step.message.buffer]), extent(buffers[step.result]));
    };
  }
  self.run(segment, memory, std::bit_cast<void*>(stream));
}

auto steps(const Executable& self) {
  std::vector<nb::typed<nb::dict, nb::str, nb::any>> all;
  for (int step = 0; step < length(self.steps()); ++step) {
    const StepSummary summary = summarize(self.plan(), *self.steps()[step]);
    auto& entry = all.emplace_back();
    entry["segment"] = step < length(self.plan().segments[0].steps) ? 0 : 1;
    entry["name"] = self.step_name(step);
    entry["labels"] = summary.labels;
    entry["ops"] = summary.ops;
    entry["bytes"] = summary.bytes;
    entry["flops"] = summary.flops;
  }
  return all;
}

/// For each step, its first kernel's label and its time.
std::vector<std::pair<std::string, double>> estimate(const Executable& self) {
  std::vector<std::pair<std::string, double>> all;
  for (const Step* step : self.steps()) all.emplace_back(step->kernels[0].label, self.step_microseconds(length(all)));
  return all;
}

int64_t workspace_bytes(const Executable& self, int segment) {
  check(segment >= 0 && segment < length(self.plan().segments), "workspace_bytes: there is no segment {}", segment);
  return self.plan().segments[segment].workspace_bytes;
}

}  // namespace

void bind_executable(nb::module_& m) {
  nb::class_<Executable>(m, "Executable")
      .def("load", &Executable::load, nb::call_guard<nb::gil_scoped_release>())
      .def("pruned", &pruned, "given"_a, "missing"_a, "wanted"_a)
      .def_prop_ro("saved_bytes", [](const Executable& self) { return self.plan().saved_bytes; })
      .def("workspace_bytes", &workspace_bytes)
      .def("uses", &Executable::externals)
      .def("run", &run, "segment"_a, "pointers"_a, "saved"_a, "workspace"_a, "stream"_a = 0,
           "all_gather"_a = nb::none())
      .def("steps", &steps)
      .def("estimate", &estimate)
      .def("kernels", &kernels);
  m.def("rewrite_names", &rewrite_names);
  m.def("nvrtc_knows", [](std::string_view device) {
    const api::Target target(device);
    return !target.hardware || cuda::nvrtc_architecture(target.hardware->architecture());
  });
  m.def("set_cpu_threads", &cpu::set_threads);
  m.def("set_nvrtc_folders", &cuda::set_nvrtc_folders);
}

}  // namespace spotweld
