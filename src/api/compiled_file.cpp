// A plan to and from its file.
#include "api/compiled.hpp"
#include "api/weights_file.hpp"
#include "base/check.hpp"
#include "cuda/engine.hpp"
#include "cuda/jit/compile.hpp"

namespace spotweld::api {

Compiled::Pointer Compiled::from_file(File file, std::string_view device, std::shared_ptr<const Weights> weights) {
  check(file.plan || !device.empty(), "it holds a graph but no plan; name a device, or use Graph's load");
  StoredPlan stored = std::move(file.plan).value_or(StoredPlan{});
  Settings settings{Target(device.empty() ? stored.device : device), stored.workspace_limit};
  settings.weights = std::move(weights);
  // Choices hold for one GPU, where planning repeats itself exactly. Kernels serve any of its architecture.
  const bool is_same = stored.stamp == settings.target.stamp();
  if (is_same && (!stored.choices.empty() || !stored.kernels.empty())) settings.choices = stored.choices;
  if (!stored.stamp.starts_with(settings.target.kernel_stamp())) stored.kernels.clear();
  for (StoredKernel& kernel : stored.kernels) {
    if (!is_same) settings.at_hand.push_back(kernel.digest);
    cuda::offer(kernel.digest, std::move(kernel.binary));
  }
  return make(std::move(file.records), std::move(settings));
}

Compiled::Pointer Compiled::load(const std::filesystem::path& path, std::string_view device) {
  try {
    File file = read_file(path);
    std::shared_ptr<const Weights> weights = load_weights(path, file);
    return from_file(std::move(file), device, std::move(weights));
  } catch (const Error& error) {
    fail("load {}: {}", path.string(), error.what());
  }
}

File Compiled::to_file() const {
  const auto& [target, limit, choices, at_hand, weights, prepared] = settings_;
  // Without a GPU's number: the machine that loads the file may have fewer.
  StoredPlan stored{target.hardware ? "cuda" : "cpu", limit, target.stamp(), choices.value_or(std::vector<int>{})};
  if (target.hardware) {
    auto kernels = cuda::kernels(*executable_);
    if (prepared) std::ranges::copy(cuda::kernels(prepared->preparation()), std::back_inserter(kernels));
    for (const auto& [source, binary] : kernels) {
      const std::uint64_t digest = cuda::digest(source, target.hardware->architecture());
      if (std::ranges::count(stored.kernels, digest, &StoredKernel::digest) > 0) continue;
      stored.kernels.push_back({source.name, digest, *binary});
    }
  }
  return {records_, stored, weights ? std::optional(describe_weights(*weights)) : std::nullopt};
}

void Compiled::save(const std::filesystem::path& path) const {
  weights() != nullptr ? write_with_weights(path, to_file(), *weights()) : write_file(path, to_file());
}

}  // namespace spotweld::api
