#include "api/recording.hpp"

#include "api/file.hpp"
#include "base/check.hpp"

namespace spotweld::api {

std::shared_ptr<Recording> Recording::load(const std::filesystem::path& path) {
  try {
    auto recording = std::make_shared<Recording>();
    for (Record& record : read_file(path).records) recording->add(std::move(record));
    return recording;
  } catch (const Error& error) {
    fail("load {}: {}", path.string(), error.what());
  }
}

void Recording::save(const std::filesystem::path& path) const { write_file(path, {records_}); }

int Recording::add(Record record) {
  check(length(records_) < kMaxOps, "{}: the graph is at its limit of {} ops", record.op, kMaxOps);
  lowering_.apply(record);
  records_.push_back(std::move(record));
  return length(records_) - 1;
}

std::string Recording::to_string() const {
  std::vector<std::string> lines;
  for (int id = 0; id < length(records_); ++id) {
    const std::string call = api::to_string(records_[id]);
    lines.push_back(!lowering_.has_value(id) ? call : fmt::format("%{}: {}{} = {}", id, dtype(id), shape(id), call));
  }
  return fmt::format("{}", fmt::join(lines, "\n"));
}

}  // namespace spotweld::api
