// Tuning results on disk. Trouble with the disk is never an error: the plan is then not tuned.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace spotweld::api {

/// The choices for a graph with that checksum under that stamp. Empty if there are none, or they are damaged.
std::vector<int> recall_tuning(std::uint64_t graph, std::string_view stamp);
void remember_tuning(std::uint64_t graph, std::string_view stamp, const std::vector<int>& choices);

}  // namespace spotweld::api
