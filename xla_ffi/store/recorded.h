// A failure that nobody was there to catch, kept until somebody asks. Thread-safe.
#pragma once

#include <cstdio>
#include <exception>
#include <mutex>
#include <utility>

namespace tbe::store {

class Recorded {
 public:
  // Keeps and logs it, unless an earlier one is waiting.
  void Add(std::exception_ptr failure) {
    const std::lock_guard lock(mutex_);
    if (waiting_) return;
    try {
      std::rethrow_exception(waiting_ = failure);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "jax_tbe: %s. jax_tbe.check() or the store's next commit raises this.\n",
                   error.what());
    }
  }

  // Throws and clears it.
  void Raise() {
    const std::lock_guard lock(mutex_);
    if (waiting_) std::rethrow_exception(std::exchange(waiting_, nullptr));
  }

 private:
  std::mutex mutex_;
  std::exception_ptr waiting_;
};

}  // namespace tbe::store
