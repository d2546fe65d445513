// Reading and searching arrays of ids or offsets.
#pragma once

#include "xla_ffi/common/lanes.h"

namespace tbe {

// An array of int32 or int64.
struct Indices {
  const void* data;
  bool wide;

  TBE_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// The last i in [0, count) with key(i) <= target, for a key that never falls. 0 if there is none.
template <class Key>
TBE_INLINE int64_t LastAtMost(int64_t count, int64_t target, Key&& key) {
  int64_t low = 0;
  while (count > 1) {
    const int64_t half = count / 2;
    if (key(low + half) <= target) low += half;
    count -= half;
  }
  return low;
}

}  // namespace tbe
