#include "plan/executable.hpp"

#include <set>

#include "base/check.hpp"

namespace spotweld {
namespace {

bool is_aligned(const void* pointer, int bytes) { return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0; }

void check_block(std::string_view name, const void* block, int64_t bytes) {
  check(bytes == 0 || (block != nullptr && is_aligned(block, kBlockAlignment)),
        "run: the {} block must be {} bytes at a multiple of {}, got address {}", name, bytes, kBlockAlignment, block);
}

}  // namespace

Executable::Executable(KernelPlan plan) : plan_(std::move(plan)) {
  for (const Segment& segment : plan_.segments) {
    std::set<BufferId> used;
    for (const Step& step : segment.steps) {
      steps_.push_back(&step);
      for (const BufferId id : touches(step)) used.insert(id);
    }
    externals_.emplace_back(used.begin(), used.lower_bound(plan_.externals));
    communicates_.push_back(std::ranges::any_of(segment.steps, all_gather_of));
  }
}

const std::vector<BufferId>& Executable::externals(int segment) const {
  check(segment >= 0 && segment < length(externals_), "run: the plan has {} segments, so none numbered {}",
        externals_.size(), segment);
  return externals_[segment];
}

void Executable::run(int segment, const Memory& memory, void* stream) const {
  check(length(memory.externals) == plan_.externals, "run: expected {} pointers, got {}", plan_.externals,
        memory.externals.size());
  for (const BufferId id : externals(segment)) {
    const Buffer& buffer = plan_.buffers[id];
    const int alignment = buffer.aligned ? 16 : size_of(buffer.dtype);
    check(memory.externals[id] != nullptr, "run: the pointer to {} is null", buffer.name);
    check(is_aligned(memory.externals[id], alignment), "run: {} must be aligned to {} bytes, got address {}",
          buffer.name, alignment, memory.externals[id]);
  }
  check(memory.scalars.size() == plan_.scalars.size(), "run: expected {} scalars, got {}", plan_.scalars.size(),
        memory.scalars.size());
  for (int i = 0; i < length(plan_.scalars); ++i) {
    const Scalar& scalar = plan_.scalars[i];
    check(is_float(scalar.dtype) || holds(scalar.dtype, memory.scalars[i]), "run: {} must be a value of {}, got {}",
          scalar.name, name(scalar.dtype), memory.scalars[i]);
  }
  check_block("saved", memory.saved, plan_.saved_bytes);
  check_block("workspace", memory.workspace, plan_.segments[segment].workspace_bytes);
  check(!communicates(segment) || memory.all_gather, "run: the plan needs a function that makes its all-gathers");
  execute(segment, memory, stream);
}

}  // namespace spotweld
