// Tells the user of a terminal why a first call takes so long.
#pragma once

#include <atomic>

namespace spotweld::cuda {

/// Counts a batch of compilations on the last line of stderr, if that is a terminal, and erases the line afterwards.
/// All batches of a process share the line and the count, so the many plans of one model read as one job.
class Progress {
 public:
  explicit Progress(int kernels);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Any thread may call this.
  void advance();

 private:
  std::atomic<int> left_;
};

}  // namespace spotweld::cuda
