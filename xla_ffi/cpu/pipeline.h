// Hides the wait for memory in a loop whose addresses are known early.
#pragma once

#include <cstdint>

#include "xla_ffi/common/lanes.h"

namespace tbe::cpu {

// Calls use(i) for each i in [0, count) in order, with the cache line at address(i) already on its
// way. The prefetch is here because GCC drops calls to a lambda that does nothing else.
template <class Address, class Use>
TBE_INLINE void Pipeline(int64_t count, Address&& address, Use&& use) {
  const int64_t ahead = Min<int64_t>(160, count);  // Enough even if most addresses repeat.
  for (int64_t i = 0; i < ahead; ++i) __builtin_prefetch(address(i));
  for (int64_t i = 0; i < count; ++i) {
    if (i + ahead < count) __builtin_prefetch(address(i + ahead));
    use(i);
  }
}

}  // namespace tbe::cpu
