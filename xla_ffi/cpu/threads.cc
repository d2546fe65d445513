#include "xla_ffi/cpu/threads.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

namespace tbe::cpu {
namespace {

// Waking a thread takes about as long as moving this many bytes.
constexpr int64_t kBytesPerThread = 768 << 10;

// Most last tasks end within this time; sleeping through them would cost another wake-up.
constexpr std::chrono::microseconds kSpinTime{200};

// Shared with helpers, which may start long after Run has returned and then find no task.
class Job {
 public:
  Job(int64_t tasks, const std::function<void(int64_t)>& fn)
      : tasks_(tasks), fn_(fn), left_(tasks) {}

  void Work() {
    int64_t done = 0;
    for (int64_t i; (i = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_; ++done) {
      try {
        fn_(i);
      } catch (...) {
        const std::lock_guard lock(mutex_);
        error_ = std::current_exception();
      }
    }
    if (done > 0 && left_.fetch_sub(done) == done) {
      const std::lock_guard lock(mutex_);
      finished_.notify_one();
    }
  }

  void Wait() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (left_ > 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return left_ == 0; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t tasks_;
  const std::function<void(int64_t)>& fn_;
  std::atomic<int64_t> next_{0}, left_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::exception_ptr error_;  // Guarded by mutex_.
};

}  // namespace

Threads Threads::AtMost(int64_t count) const {
  return {std::clamp<int64_t>(count, 1, count_), schedule_};
}

Threads Threads::For(int64_t bytes) const { return AtMost(bytes / kBytesPerThread); }

void Threads::Run(int64_t tasks, const std::function<void(int64_t)>& fn) const {
  const int64_t helpers = std::min(count_, tasks) - 1;
  if (helpers <= 0) {
    for (int64_t i = 0; i < tasks; ++i) fn(i);
    return;
  }
  const auto job = std::make_shared<Job>(tasks, fn);
  try {
    for (int64_t i = 0; i < helpers; ++i) schedule_([job] { job->Work(); });
  } catch (const std::bad_alloc&) {
    // Helpers already scheduled use `fn`, so the job goes on with fewer of them.
  }
  job->Work();
  job->Wait();
}

void Threads::RunSlices(int64_t size, int64_t step,
                        const std::function<void(int64_t, int64_t)>& fn) const {
  Run((size + step - 1) / step, [&](int64_t i) { fn(i * step, std::min(size, (i + 1) * step)); });
}

}  // namespace tbe::cpu
