#pragma once

#include "api/ops.hpp"

namespace spotweld::api {

/// Builds the core's graph from records.
class Replay {
 public:
  Replay() = default;
  /// Of a whole graph. Any `layouts` replace those that its input tensors declare.
  Replay(std::span<const Record> records, std::vector<Layout> layouts);

  // Values point into the graph.
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay() = default;

  /// Trusts nothing about the record. If it throws, the graph computes what it did before.
  void apply(const Record& record);

  [[nodiscard]] const Value& value(int id) const;
  [[nodiscard]] const Lowered& lowered() const { return lowered_; }

 private:
  Lowered lowered_;
  std::vector<Value> values_;
};

}  // namespace spotweld::api
