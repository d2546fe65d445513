// Makes an allocation fail, on this thread and inside the store's own code.
#pragma once

#include <cerrno>
#include <cstdint>
#include <new>
#include <utility>

#include "xla_ffi/store/error.h"

namespace tbe::store::test::memory {

inline thread_local int64_t fails_at = 0;  // Which allocation from now on, from 1, if not 0.
inline thread_local int64_t injected = 0;  // Failures so far.
inline thread_local bool counting = false;

// Says whether allocations count, for the life of this object.
class Counting {
 public:
  explicit Counting(bool counts) : before_(std::exchange(counting, counts)) {}
  ~Counting() { counting = before_; }

 private:
  const bool before_;
};

// Runs a call of the store's. Tests then treat a lack of memory as any other Error.
template <class Call>
auto Scarce(Call&& call) {
  try {
    const Counting counts(true);
    return call();
  } catch (const std::bad_alloc&) {
    throw Error("no memory", ENOMEM);
  }
}

}  // namespace tbe::store::test::memory
