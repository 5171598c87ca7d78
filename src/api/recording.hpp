#pragma once

#include <filesystem>
#include <memory>

#include "api/lowering.hpp"

namespace spotweld::api {

/// A graph, as both the C++ and the Python interface hold it.
class Recording {
 public:
  static std::shared_ptr<Recording> load(const std::filesystem::path& path);
  void save(const std::filesystem::path& path) const;

  /// Checks a record and appends it. Returns its position.
  int add(Record record);

  [[nodiscard]] const std::vector<Record>& records() const { return records_; }
  [[nodiscard]] Shape shape(int id) const { return lowering_.value(id).shape; }
  [[nodiscard]] std::string_view dtype(int id) const { return name(lowering_.value(id).tensor->dtype); }
  [[nodiscard]] std::string to_string() const;

 private:
  std::vector<Record> records_;
  Lowering lowering_;  ///< Only checks and infers. Each plan lowers the records anew.
};

}  // namespace spotweld::api
