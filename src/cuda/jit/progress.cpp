#include "cuda/jit/progress.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>
#include <mutex>

#include "base/environment.hpp"

namespace spotweld::cuda {
namespace {

void count_compilations(int finished, int added) {
  static std::mutex mutex;
  static int done = 0;
  static int total = 0;
  if (finished == 0 && added == 0) return;
  const std::scoped_lock lock(mutex);
  done += finished;
  total += added;
  if (isatty(STDERR_FILENO) == 0 || environment("TERM") == "dumb") return;
  const std::string text = done < total ? fmt::format("spotweld: compiling kernels, {} of {} done", done, total) : "";
  std::fputs(fmt::format("\r{}\x1b[K", text).c_str(), stderr);
}

}  // namespace

Progress::Progress(int kernels) : left_(kernels) { count_compilations(0, kernels); }

Progress::~Progress() { count_compilations(0, -left_); }

void Progress::advance() {
  --left_;
  count_compilations(1, 0);
}

}  // namespace spotweld::cuda
