// A mutex granted in the order of asking, so that a busy caller cannot starve the background.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace tbe::store {

class FairMutex {
 public:
  void lock() {
    std::unique_lock lock(mutex_);
    const uint64_t ticket = issued_++;
    turn_.wait(lock, [&] { return serving_ == ticket; });
  }

  void unlock() {
    const std::lock_guard lock(mutex_);
    if (++serving_ != issued_) turn_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable turn_;
  uint64_t issued_ = 0, serving_ = 0;
};

}  // namespace tbe::store
