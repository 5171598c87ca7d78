// What `explain` and the `spotweld` command ask of the core.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "api/target.hpp"
#include "bindings.hpp"
#include "cuda/jit/cache.hpp"
#include "cuda/jit/nvrtc.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/driver.hpp"
#include "plan/executable.hpp"

namespace spotweld {
namespace {

std::vector<std::set<int>> step_sources(const Executable& executable) {
  std::vector<std::set<int>> writers(executable.plan().buffers.size());
  std::vector<std::set<int>> sources;
  for (const Step* step : executable.steps()) {
    std::set<int> earlier;
    for (const Kernel& kernel : step->kernels) {
      for (const BufferId id : reads(kernel)) earlier.insert(writers[id].begin(), writers[id].end());
      for (const BufferId id : writes(kernel)) writers[id].insert(length(sources));
    }
    earlier.erase(length(sources));
    sources.push_back(std::move(earlier));
  }
  return sources;
}

std::vector<std::string_view> tensor_core_types(std::string_view device) {
  api::Target target(device);
  if (target.hardware) target.hardware->portable = false;  // Whoever asks for the portable kernel wants it to run.
  std::vector<std::string_view> names;
  std::ranges::transform(target.info().tensor_core_types, std::back_inserter(names),
                         [](DType type) { return name(type); });
  return names;
}

int count_gpus() {
  int count = 0;
  cuda::driver().require(cuda::driver().cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

}  // namespace

void bind_reports(nanobind::module_& m) {
  m.def("step_sources", &step_sources);
  m.def("nvrtc_version", &cuda::nvrtc_version);
  m.def("driver_version", [] { return std::pair(cuda::driver().version / 1000, cuda::driver().version % 1000 / 10); });
  m.def("gpu_count", &count_gpus);
  m.def("gpu_capability", [](int ordinal) { return cuda::Device::get(ordinal).hardware().capability; });
  m.def("tensor_core_types", &tensor_core_types);
  m.def("is_measured", [](int capability) { return cuda::describe(capability).has_wgmma(); });
  m.def("peaks_with_mma", [](int capability) { return cuda::describe(capability).peaks_with_mma(); });
  m.def("gpu_stamp", [](int ordinal) { return api::Target(fmt::format("cuda:{}", ordinal)).stamp(); });
  m.def("read_verdict", [](std::string_view key) {
    const std::string entry = cuda::DiskCache().read_entry(key, "verdict");
    return nanobind::bytes(entry.data(), entry.size());
  });
  m.def("write_verdict",
        [](std::string_view key, std::string_view text) { cuda::DiskCache().write_entry(key, "verdict", text); });
  m.def("cache_usage", [] {
    const cuda::CacheUsage usage = cuda::DiskCache().usage();
    return std::tuple(usage.folder.empty() ? std::nullopt : std::optional(usage.folder), usage.entries, usage.bytes,
                      usage.limit);
  });
  m.def("clear_cache", [] { cuda::DiskCache().clear(); });
}

}  // namespace spotweld
