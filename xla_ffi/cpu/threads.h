// Fork-join parallelism on threads borrowed from XLA.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "xla_ffi/common/fault.h"

namespace tbe::cpu {

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Threads() = default;  // Only the calling thread.
  Threads(int64_t count, Schedule schedule) : count_(count), schedule_(std::move(schedule)) {}

  int64_t count() const { return count_; }

  // At least the calling thread, and at most `count`.
  Threads AtMost(int64_t count) const;

  // As many of these threads as a job that moves about `bytes` can pay for waking.
  Threads For(int64_t bytes) const;

  // Calls fn(i) for each i in [0, tasks) and returns when all are done. The caller works too, and
  // never waits for a thread to start, so a busy pool cannot deadlock it. Rethrows what fn throws.
  void Run(int64_t tasks, const std::function<void(int64_t)>& fn) const;

  // Calls fn(begin, end) on consecutive slices of [0, size) that are `step` long.
  void RunSlices(int64_t size, int64_t step, const std::function<void(int64_t, int64_t)>& fn) const;

 private:
  int64_t count_ = 1;
  Schedule schedule_;
};

// The fault to report, of all that tasks find.
class FirstFault {
 public:
  void Add(FaultKey key) {
    FaultKey seen = key_.load(std::memory_order_relaxed);
    while (key < seen && !key_.compare_exchange_weak(seen, key, std::memory_order_relaxed)) {
    }
  }
  FaultKey key() const { return key_.load(std::memory_order_relaxed); }

 private:
  std::atomic<FaultKey> key_{kNoFault};
};

}  // namespace tbe::cpu
