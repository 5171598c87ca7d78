// A compiled graph. Include <spotweld/spotweld.hpp>.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace spotweld::api {

class Compiled;

/// Sizes: N,C,H,W for an image and K,C,R,S for a filter.
using Shape = std::vector<std::int64_t>;
/// In elements, one for each size.
using Strides = std::vector<std::int64_t>;

/// An input or an output of a plan.
struct TensorInfo {
  std::string name;
  Shape shape;
  std::string dtype;
  Strides strides;
  std::size_t bytes = 0;   ///< From the first element to the end of the last.
  bool is_scalar = false;  ///< Passed by value.
};

/// By name: a pointer for each input and output, and a number for each scalar.
using Arguments = std::map<std::string, std::variant<const void*, double, std::int64_t>, std::less<>>;

/// Copies are cheap. Any number of threads may run a plan at once, each with a workspace of its own.
class Plan {
 public:
  /// A move copies too, so no plan is ever empty.
  Plan(const Plan&) = default;
  Plan& operator=(const Plan&) = default;

  [[nodiscard]] const std::string& device() const;
  [[nodiscard]] const std::vector<TensorInfo>& inputs() const;
  [[nodiscard]] const std::vector<TensorInfo>& outputs() const;
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// All memory is the plan's device's. On a GPU this only queues kernels on `stream`, a `cudaStream_t`.
  void run(const Arguments& arguments, void* workspace = nullptr, std::size_t workspace_bytes = 0,
           void* stream = nullptr) const;

  /// Times the candidates for each kernel, keeps the fastest and remembers them on disk. It may change
  /// `workspace_bytes`. The CPU has nothing to tune.
  void autotune();

  /// Writes the graph and its kernels as JSON, and any weights into a safetensors file beside that.
  void save(const std::filesystem::path& path) const;

  /// Prints the tensors and each kernel.
  friend std::ostream& operator<<(std::ostream& stream, const Plan& plan);

 private:
  friend class Graph;
  friend Plan load(const std::filesystem::path& path, std::string_view device);

  explicit Plan(std::shared_ptr<const Compiled> compiled) : compiled_(std::move(compiled)) {}

  std::shared_ptr<const Compiled> compiled_;
};

/// Reads a plan, for the device that it was compiled for unless another is given. Any weights are read
/// and prepared before it returns. The file holds machine code, so load only your own.
Plan load(const std::filesystem::path& path, std::string_view device = {});

}  // namespace spotweld::api
