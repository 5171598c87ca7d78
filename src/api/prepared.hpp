#pragma once

#include "api/target.hpp"
#include "api/weights.hpp"
#include "plan/executable.hpp"

namespace spotweld::api {

/// A plan's weights in its device's memory, as its calls read them. They never change, so any stream may read them.
class Prepared {
 public:
  /// Runs the preparation and waits for it. `call` is the other part that `split_preparation` has left, of whose
  /// external buffers the caller passes the first `arguments`.
  Prepared(std::unique_ptr<Executable> preparation, const KernelPlan& call, int arguments, const Weights& weights,
           const Target& target);

  [[nodiscard]] const Executable& preparation() const { return *preparation_; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  /// The addresses of all of a call's external buffers.
  [[nodiscard]] std::vector<void*> externals(std::span<void* const> arguments) const;

 private:
  std::unique_ptr<Executable> preparation_;
  int64_t bytes_ = 0;
  std::shared_ptr<std::byte> block_;  ///< Null for an architecture.
  std::vector<void*> externals_;      ///< Null for the arguments, and for what no call reads.
};

}  // namespace spotweld::api
