// The parallel algorithms that come from CUB.
#pragma once

#include <cstdint>

#include "cuda/device.h"

namespace tbe::gpu {

template <class Key>
struct Pairs {
  Key* keys;
  uint32_t* values;
};

// A stable sort on the low `bits` of the keys. It may overwrite `pairs`. Key is uint32_t or
// uint64_t.
template <class Key>
Pairs<Key> SortPairs(const Device& device, Pairs<Key> pairs, int32_t count, int bits);

// In place, values[i] becomes the sum of those before it.
void ExclusiveSum(const Device& device, int32_t* values, int32_t count);

// The same bits on every run on one GPU.
void Sum(const Device& device, const float* values, int32_t count, float* out);

}  // namespace tbe::gpu
