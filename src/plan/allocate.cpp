#include <map>
#include <optional>
#include <span>

#include "plan/plan.hpp"

namespace spotweld {
namespace {

/// The free ranges of a block of memory.
class Block {
 public:
  /// Best fit.
  std::optional<int64_t> reuse(int64_t bytes) {
    auto best = free_.end();
    for (auto range = free_.begin(); range != free_.end(); ++range) {
      if (range->second >= bytes && (best == free_.end() || range->second < best->second)) best = range;
    }
    if (best == free_.end()) return {};
    const auto [offset, size] = *best;
    free_.erase(best);
    if (size > bytes) free_[offset + bytes] = size - bytes;
    return offset;
  }

  int64_t grow(int64_t bytes) {
    if (!free_.empty() && free_.rbegin()->first + free_.rbegin()->second == size_) {
      size_ = free_.rbegin()->first;
      free_.erase(size_);
    }
    size_ += bytes;
    return size_ - bytes;
  }

  void release(int64_t offset, int64_t bytes) {
    if (const auto next = free_.find(offset + bytes); next != free_.end()) {
      bytes += next->second;
      free_.erase(next);
    }
    auto previous = free_.lower_bound(offset);
    if (previous != free_.begin() && (--previous)->first + previous->second == offset) {
      previous->second += bytes;
    } else {
      free_[offset] = bytes;
    }
  }

  [[nodiscard]] int64_t size() const { return size_; }

 private:
  std::map<int64_t, int64_t> free_;
  int64_t size_ = 0;
};

int64_t padded_bytes(const Buffer& buffer) { return round_up(buffer.bytes, kBlockAlignment); }

struct Lifetime {
  BufferId buffer = 0;
  int first = 0;
  int last = 0;
};

/// Places the largest buffers first, each as low as it can lie, and keeps that if it takes less than `size`.
int64_t compact(KernelPlan& plan, std::vector<Lifetime> lives, int64_t size) {
  const auto bytes = [&](const Lifetime& life) { return padded_bytes(plan.buffers[life.buffer]); };
  std::ranges::stable_sort(lives, std::greater{}, bytes);
  std::multimap<int64_t, Lifetime> by_offset;
  int64_t end = 0;
  for (const Lifetime& life : lives) {
    int64_t offset = 0;
    for (const auto& [start, other] : by_offset) {
      if (start >= offset + bytes(life)) break;
      if (other.first <= life.last && life.first <= other.last) offset = std::max(offset, start + bytes(other));
    }
    by_offset.emplace(offset, life);
    end = std::max(end, offset + bytes(life));
    if (end >= size) return size;
  }
  for (const auto& [offset, life] : by_offset) plan.buffers[life.buffer].offset = offset;
  return end;
}

/// Places a segment's scratch buffers. `timeline` lists the buffers of each step, starting at the border to the other
/// segment, where the saved block is full. From there on it empties, and scratch moves in.
int64_t sweep(KernelPlan& plan, const std::vector<std::vector<BufferId>>& timeline, std::vector<bool> placed) {
  std::vector<int> last(plan.buffers.size());
  for (int time = 0; time < length(timeline); ++time) {
    for (const BufferId id : timeline[time]) last[id] = time;
  }
  Block saved;
  Block workspace;
  std::vector<Lifetime> in_workspace;
  for (int time = 0; time < length(timeline); ++time) {
    for (const BufferId id : timeline[time]) {
      if (placed[id]) continue;
      placed[id] = true;
      Buffer& buffer = plan.buffers[id];
      auto offset = saved.reuse(padded_bytes(buffer));
      buffer.place = offset ? Place::Saved : Place::Workspace;
      if (!offset) offset = workspace.reuse(padded_bytes(buffer));
      buffer.offset = offset ? *offset : workspace.grow(padded_bytes(buffer));
      if (buffer.place == Place::Workspace) in_workspace.push_back({id, time, last[id]});
    }
    for (const BufferId id : timeline[time]) {
      const Buffer& buffer = plan.buffers[id];
      if (last[id] == time)
        (buffer.place == Place::Saved ? saved : workspace).release(buffer.offset, padded_bytes(buffer));
    }
  }
  // Small buffers split the ranges that large ones need. Mending that takes quadratic time.
  const bool is_worth_it = workspace.size() > int64_t{1} << 30 && in_workspace.size() < 4096;
  return is_worth_it ? compact(plan, std::move(in_workspace), workspace.size()) : workspace.size();
}

/// Where a buffer is used: from which segment on, and last by which step.
struct Use {
  int first_segment = -1;
  const Step* first = nullptr;
  const Step* last = nullptr;
  bool is_sent = false;  ///< By an all-gather, which knows only the two blocks.
};

std::vector<Use> find_uses(const KernelPlan& plan) {
  std::vector<Use> uses(plan.buffers.size());
  for (int segment = 0; segment < length(plan.segments); ++segment) {
    for (const Step& step : plan.segments[segment].steps) {
      for (const BufferId id : touches(step)) {
        if (uses[id].first == nullptr) uses[id] = {segment, &step};
        uses[id].last = &step;
        uses[id].is_sent |= all_gather_of(step) != nullptr;
      }
    }
  }
  return uses;
}

/// Whether a kernel has a buffer in one load and nowhere else, and so reads each element just where it writes one.
bool reads_in_order(const Kernel& kernel, const Access& load) {
  return count_reads(kernel, {load.buffer}) == 1 && load.offset == 0 && is_dense(load, kernel.shape);
}

/// An output's memory is idle until it is written. A tensor that turns into it, as a shortcut's gradient does, can be
/// there meanwhile.
void lend_outputs(KernelPlan& plan, int segment, const std::vector<Use>& uses) {
  for (const Step& step : plan.segments[segment].steps) {
    if (step.kernels.size() != 1) continue;
    const Kernel& kernel = step.kernels[0];
    for (const auto& [value, id, strides, offset] : kernel.stores) {
      if (id < plan.inputs || id >= plan.externals || !strides.empty() || uses[id].first != &step) continue;
      const auto fits = [&, &output = plan.buffers[id]](const Access& load) {
        const Buffer& buffer = plan.buffers[load.buffer];
        const Use& use = uses[load.buffer];
        const bool is_plain = !buffer.partial && !buffer.is_bits && !buffer.is_borrowed && !buffer.is_inlined;
        return buffer.place == Place::Workspace && is_plain && buffer.dtype == output.dtype &&
               elements(buffer.shape) == elements(kernel.shape) && use.first_segment == segment && use.last == &step &&
               !use.is_sent && reads_in_order(kernel, load);
      };
      const auto load = std::ranges::find_if(kernel.program.loads, fits);
      if (load == kernel.program.loads.end()) continue;
      plan.buffers[load->buffer].place = Place::Output;
      plan.buffers[load->buffer].host = id;
    }
  }
}

}  // namespace

void allocate(KernelPlan& plan) {
  // A pruned plan may have been placed before.
  for (Buffer& buffer : std::span(plan.buffers).subspan(plan.externals)) {
    if (!buffer.is_borrowed) buffer.place = Place::Workspace;
  }
  const std::vector<Use> uses = find_uses(plan);
  std::array<std::vector<std::vector<BufferId>>, 2> timelines;
  for (int segment = 0; segment < length(plan.segments); ++segment) {
    lend_outputs(plan, segment, uses);
    for (const Step& step : plan.segments[segment].steps) {
      std::erase_if(timelines[segment].emplace_back(touches(step)), [&](BufferId id) {
        const Buffer& buffer = plan.buffers[id];
        return id < plan.externals || buffer.place == Place::Output || buffer.is_borrowed || buffer.is_inlined;
      });
    }
  }

  std::vector<bool> in_backward(plan.buffers.size());
  for (const auto& buffers : timelines[1]) {
    for (const BufferId id : buffers) in_backward[id] = true;
  }
  // In the order of their making, so that the space not yet written and the space done with are each in one piece.
  std::vector<bool> is_saved(plan.buffers.size());
  for (const auto& buffers : timelines[0]) {
    for (const BufferId id : buffers) {
      if (!in_backward[id] || is_saved[id]) continue;
      is_saved[id] = true;
      plan.buffers[id].place = Place::Saved;
      plan.buffers[id].offset = plan.saved_bytes;
      plan.saved_bytes += padded_bytes(plan.buffers[id]);
    }
  }

  std::ranges::reverse(timelines[0]);
  for (int segment = 0; segment < length(plan.segments); ++segment) {
    plan.segments[segment].workspace_bytes = sweep(plan, timelines[segment], is_saved);
  }
}

}  // namespace spotweld
