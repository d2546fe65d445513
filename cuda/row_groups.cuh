// The first half of every backward pass: all occurrences of ids, sorted by table and row.
#pragma once

#include <vector>

#include "cuda/scope.cuh"

namespace tbe::gpu {

// table << 32 | row. Padding, and ids of tables that are left out, sort last.
using RowKey = uint64_t;
inline constexpr RowKey kNoRow = ~RowKey{0};

__device__ __forceinline__ int TableOf(RowKey key) { return static_cast<int>(key >> 32); }
__device__ __forceinline__ int64_t RowOf(RowKey key) { return static_cast<uint32_t>(key); }

// Where one occurrence's gradient comes from.
struct alignas(16) Source {
  const char* cotangent;
  union {
    float scale;    // What the cotangent is multiplied by;
    int32_t place;  // or, under max pooling, the id's place in its bag.
  };
  int32_t max_batch;  // Its batch if that is max-pooled, else -1.
};

// One row's entries are consecutive, in the order of batch and position.
struct RowGroups {
  const RowKey* keys;
  const Source* sources;
  int64_t count;

  __device__ RowKey KeyAt(int64_t i) const { return i >= 0 && i < count ? keys[i] : kNoRow; }
  __device__ bool StartsRow(int64_t i) const {
    return KeyAt(i) != kNoRow && KeyAt(i) != KeyAt(i - 1);
  }

  // How many entries, going from `i` in `direction` (1 or -1), have entry i's row. At least 1.
  __device__ int64_t Reach(int64_t i, int direction) const {
    const RowKey key = keys[i];
    int64_t same = 0, step = 1;
    for (; KeyAt(i + (same + step) * direction) == key; step *= 2) same += step;
    while ((step /= 2) > 0) {
      if (KeyAt(i + (same + step) * direction) == key) same += step;
    }
    return same + 1;
  }
};

// Where a batch's ids and bags start, counting through all batches.
struct BatchStart {
  int64_t id, bag;
};

// What the host works out for GroupRows. Begin uploads its vectors.
struct GroupPlan {
  GroupPlan(const Call& call, Call::Tables which);

  std::vector<BatchStart> batch_starts;  // One a batch, and the totals.
  // Sort keys number the rows of the chosen tables in one series, so they have few bits.
  std::vector<int64_t> first_keys;  // One a table, and the total.
};

// Checks every id of the call, and groups those of the chosen tables.
RowGroups GroupRows(const Device& device, const Call& call, const Scope& scope,
                    const GroupPlan& plan, const BatchStart* batch_starts,
                    const int64_t* first_keys);

}  // namespace tbe::gpu
