#pragma once

#include "api/ops.hpp"

namespace spotweld::api {

/// Builds the core's graph from records.
class Lowering {
 public:
  Lowering() = default;
  /// Of a whole graph. Any `layouts` replace those that its input tensors declare.
  Lowering(std::span<const Record> records, std::vector<Layout> layouts);

  // Values point into the graph.
  Lowering(const Lowering&) = delete;
  Lowering& operator=(const Lowering&) = delete;
  ~Lowering() = default;

  /// Trusts nothing about the record. If it throws, the graph computes what it did before.
  void apply(const Record& record, Preference wanted = nullptr);

  [[nodiscard]] bool has_value(int id) const { return id >= 0 && id < length(values_) && values_[id].tensor; }
  [[nodiscard]] const Value& value(int id) const;
  [[nodiscard]] const Lowered& lowered() const { return lowered_; }

 private:
  Lowered lowered_;
  std::vector<Value> values_;
};

/// The oldest version of the file format that holds these.
int format_version(std::span<const Record> records);

}  // namespace spotweld::api
