#include "base/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace spotweld {
namespace {

struct Job {
  const std::function<void(int64_t)>& task;
  const int64_t count;
  int seats;        // Workers that may still join.
  int working = 0;  // Workers that have joined and not yet left.
  std::atomic<int64_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr error;

  void drain() noexcept {
    try {
      for (int64_t i = next++; i < count; i = next++) task(i);
    } catch (...) {
      if (!failed.test_and_set()) error = std::current_exception();
      next = count;
    }
  }
};

// Idle workers sleep at once: spinning would take cores from the framework's own pool between two plans.
class Pool {
 public:
  // The caller works too, so a job ends even while other callers hold every worker.
  void run(Job& job) {
    std::unique_lock lock(mutex_);
    hire(job.seats);
    jobs_.push_back(&job);
    lock.unlock();
    posted_.notify_all();
    job.drain();
    lock.lock();
    std::erase(jobs_, &job);
    left_.wait(lock, [&] { return job.working == 0; });
  }

 private:
  void hire(int count) {
    try {
      for (; workers_ < count; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads. Fewer give the same result.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return !jobs_.empty(); });
      Job& job = *jobs_.front();
      if (--job.seats == 0) std::erase(jobs_, &job);
      ++job.working;
      lock.unlock();
      job.drain();
      lock.lock();
      if (--job.working == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable left_;
  std::vector<Job*> jobs_;
  int workers_ = 0;
};

// Never destroyed, as its workers outlive `main`. A forked child has none of them and may inherit a held lock, so
// it starts over.
Pool* const pool = [] {
  pthread_atfork(nullptr, nullptr, [] { std::construct_at(pool); });
  return new Pool;
}();

}  // namespace

void run_tasks(int threads, int64_t count, const std::function<void(int64_t)>& task) {
  Job job{.task = task, .count = count, .seats = static_cast<int>(std::min<int64_t>(threads, count)) - 1};
  if (job.seats > 0) {
    pool->run(job);
  } else {
    job.drain();
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace spotweld
