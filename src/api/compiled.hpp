#pragma once

#include <mutex>

#include "api/file.hpp"
#include "api/prepared.hpp"
#include "api/recording.hpp"
#include "api/target.hpp"
#include "plan/executable.hpp"

namespace spotweld::api {

/// A plan, as `fuse` and both interfaces hold it. It never changes, so threads may share it.
class Compiled : public std::enable_shared_from_this<Compiled> {
 public:
  using Pointer = std::shared_ptr<const Compiled>;

  struct Settings {
    Target target;
    int64_t workspace_limit = -1;
    std::optional<std::vector<int>> choices;   ///< Without any, those that the disk remembers.
    std::vector<std::uint64_t> at_hand;        ///< Failing that too, steps prefer the kernels with these digests.
    std::shared_ptr<const Weights> weights;    ///< The inputs that the plan holds, if any.
    std::shared_ptr<const Prepared> prepared;  ///< Those as a plan of the same records and target has prepared them.
  };

  /// Only plans, and prepares any weights. Its executable must load its kernels before it runs, is saved or is shared.
  Compiled(std::vector<Record> records, Settings settings, const std::vector<Layout>& layouts = {});
  /// Loads them too.
  static Pointer make(std::vector<Record> records, Settings settings, const std::vector<Layout>& layouts = {});

  /// An empty `device` is the file's.
  static Pointer from_file(File file, std::string_view device, std::shared_ptr<const Weights> weights);
  static Pointer load(const std::filesystem::path& path, std::string_view device);
  [[nodiscard]] File to_file() const;
  void save(const std::filesystem::path& path) const;

  [[nodiscard]] const std::string& device() const { return settings_.target.name; }
  [[nodiscard]] const std::vector<TensorInfo>& inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<TensorInfo>& outputs() const { return outputs_; }
  /// Which of the input tensors a call overwrites.
  [[nodiscard]] const std::vector<int>& updated() const { return updated_; }
  [[nodiscard]] std::size_t workspace_bytes() const;
  [[nodiscard]] Executable& executable() const { return *executable_; }
  /// Null if it has none. `inputs` and `run` leave them out.
  [[nodiscard]] const Weights* weights() const { return settings_.weights.get(); }
  [[nodiscard]] std::string to_string() const;

  [[nodiscard]] Pointer autotuned() const;

  /// The plan for input tensors at these addresses and with these strides: this one, or one that is planned at its
  /// first use.
  [[nodiscard]] Pointer variant(std::span<void* const> addresses, const std::vector<Strides>& strides) const;

  /// `addresses` are those of the input tensors and then of the outputs.
  void run(std::span<void* const> addresses, std::span<const double> scalars, std::span<std::byte> workspace,
           void* stream) const;

 private:
  /// Prepares the weights, and takes them out of the inputs and their kernels out of `plan`.
  void hold_weights(KernelPlan& plan, const std::vector<Layout>& layouts);
  [[nodiscard]] Settings with_choices(std::optional<std::vector<int>> choices) const;
  /// Kernels read and write in any order, so a write on top of another tensor would be silently wrong.
  void check_overlaps(std::span<void* const> addresses, std::span<std::byte> workspace) const;

  std::vector<Record> records_;
  Settings settings_;
  std::vector<TensorInfo> inputs_;
  std::vector<TensorInfo> outputs_;
  std::vector<TensorInfo> tensors_;  ///< Those that have an address.
  std::vector<int> updated_;
  std::vector<Layout> layouts_;  ///< Of the input tensors.
  std::unique_ptr<Executable> executable_;

  mutable std::mutex mutex_;
  mutable std::map<std::vector<Layout>, Pointer> variants_;
};

}  // namespace spotweld::api
