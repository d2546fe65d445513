// Searches that take fewer dependent loads than LastAtMost. Keys never fall.
#pragma once

#include "cuda/launch.cuh"
#include "xla_ffi/common/indices.h"

namespace tbe::gpu {

// LastAtMost, in time that grows with the answer's distance from `guess`, which is in [0, count).
template <class Key>
__device__ __forceinline__ int64_t LastAtMostNear(int64_t guess, int64_t count, int64_t target,
                                                  Key&& key) {
  int64_t low = guess, high = guess + 1;
  for (int64_t step = 1; low > 0 && key(low) > target; step *= 2) {
    high = low;
    low = Max<int64_t>(low - step, 0);
  }
  for (int64_t step = 1; high < count && key(high) <= target; step *= 2) {
    low = high;
    high = Min(high + step, count);
  }
  return low + LastAtMost(high - low, target, [&](int64_t i) { return key(low + i); });
}

// LastAtMost, 32 ways at a time. All lanes of a warp call it with the same arguments.
template <class Key>
__device__ __forceinline__ int64_t WarpLastAtMost(int64_t count, int64_t target, Key&& key) {
  int64_t low = 0;
  while (count > 1) {
    const int64_t step = CeilDiv(count, kWarp), own = Lane() * step;
    const bool within = own == 0 || (own < count && key(low + own) <= target);
    const int64_t skipped = (__popc(__ballot_sync(kAllLanes, within)) - 1) * step;
    low += skipped;
    count = Min(step, count - skipped);
  }
  return low;
}

}  // namespace tbe::gpu
