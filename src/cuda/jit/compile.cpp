#include "cuda/jit/compile.hpp"

#include <unistd.h>

#include <atomic>
#include <fstream>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <unordered_set>

#include "base/check.hpp"
#include "base/environment.hpp"
#include "base/math.hpp"
#include "base/threads.hpp"
#include "cuda/jit/cache.hpp"
#include "cuda/jit/nvrtc.hpp"

namespace spotweld::cuda {
namespace {

/// The binaries that this process has seen. Equal sources share one, so a device loads it once.
class MemoryCache {
 public:
  std::shared_ptr<const Binary> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = binaries_.find(key);
    return found == binaries_.end() ? nullptr : found->second;
  }

  /// If another thread compiled the same source meanwhile, the first binary stays.
  void store(const std::string& key, Binary binary) {
    const std::scoped_lock lock(mutex_);
    binaries_.try_emplace(key, std::make_shared<const Binary>(std::move(binary)));
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Binary>> binaries_;
};

MemoryCache& offered() {
  static MemoryCache cache;
  return cache;
}

/// Writes a file into SPOTWELD_DUMP_DIR, if that is set.
void dump(const std::string& name, std::string_view bytes) {
  const auto folder = environment("SPOTWELD_DUMP_DIR");
  if (!folder) return;
  std::error_code ignored;
  std::filesystem::create_directories(*folder, ignored);
  std::ofstream file(std::filesystem::path(*folder) / name, std::ios::binary);
  check(!(file << bytes).flush().fail(), "cuda: cannot write {} into SPOTWELD_DUMP_DIR ({})", name, *folder);
}

/// Counts compilations on the last line of stderr, if that is a terminal, and erases the line afterwards. All batches
/// of a process share the line and the count, so the many plans of one model read as one job.
void show_progress(int finished, int added) {
  static std::mutex mutex;
  static int done = 0;
  static int total = 0;
  const std::scoped_lock lock(mutex);
  done += finished;
  total += added;
  if (isatty(STDERR_FILENO) == 0 || environment("TERM") == "dumb") return;
  const std::string text = done < total ? fmt::format("spotweld: compiling kernels, {} of {} done", done, total) : "";
  std::fputs(fmt::format("\r{}\x1b[K", text).c_str(), stderr);
}

/// Gives `keep` each source's binary, from the disk cache or else from NVRTC.
template <class Keep>
void find_or_compile(std::span<const Source* const> sources, std::string_view architecture, const Keep& keep) {
  const DiskCache disk;
  const std::string toolchain = describe_toolchain(architecture);
  const auto stem_of = [&](const Source& source) {
    return fmt::format("{}.{:016x}.{}", source.name, fingerprint(source.text), architecture);
  };
  const auto finish = [&](const Source& source, Binary binary) {
    dump(stem_of(source) + ".log", binary.log);
    dump(stem_of(source) + ".cubin", binary.cubin);
    keep(source, std::move(binary));
  };

  for (const Header& header : kernel_headers()) dump(header.name, header.text);
  std::vector<const Source*> cold;
  for (const Source* source : sources) {
    dump(stem_of(*source) + ".cu", source->text);  // First, as it matters most when it does not compile.
    if (std::optional<Binary> binary = disk.find(toolchain + source->text)) {
      finish(*source, *std::move(binary));
    } else {
      cold.push_back(source);
    }
  }
  if (cold.empty()) return;

  std::atomic<int> left = length(cold);
  show_progress(0, left);
  try {
    run_tasks(static_cast<int>(std::thread::hardware_concurrency()), length(cold), [&](int64_t index) {
      Binary binary = run_nvrtc(*cold[index], architecture);
      disk.store(toolchain + cold[index]->text, binary);
      finish(*cold[index], std::move(binary));
      --left;
      show_progress(1, 0);
    });
  } catch (...) {
    show_progress(0, -left);
    throw;
  }
  disk.trim();
}

}  // namespace

std::uint64_t digest(const Source& source, std::string_view architecture) {
  return fingerprint(fmt::format("{:016x}\n{}\n{}", headers_fingerprint(), architecture, source.text));
}

void offer(std::uint64_t digest, Binary binary) { offered().store(std::to_string(digest), std::move(binary)); }

std::vector<std::shared_ptr<const Binary>> compile(std::span<const Source> sources, std::string_view architecture) {
  static MemoryCache memory;
  const auto key_of = [&](const Source& source) { return fmt::format("{}\n{}", architecture, source.text); };

  std::unordered_set<std::string_view> distinct;
  std::vector<const Source*> missing;
  for (const Source& source : sources) {
    if (!distinct.insert(source.text).second || memory.find(key_of(source))) continue;
    if (const auto binary = offered().find(std::to_string(digest(source, architecture)))) {
      memory.store(key_of(source), *binary);
    } else {
      missing.push_back(&source);
    }
  }
  if (!missing.empty()) {
    find_or_compile(missing, architecture,
                    [&](const Source& source, Binary binary) { memory.store(key_of(source), std::move(binary)); });
  }

  std::vector<std::shared_ptr<const Binary>> binaries;
  binaries.reserve(sources.size());
  for (const Source& source : sources) binaries.push_back(memory.find(key_of(source)));
  return binaries;
}

}  // namespace spotweld::cuda
