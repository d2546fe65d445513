#include "cuda/row_sums.cuh"

namespace tbe::gpu {
namespace {

// The length of the chunk of `level` that starts at entry i, or 0 if none does.
__device__ __forceinline__ int32_t ChunkAt(const RowSums& sums, int64_t i, int level) {
  const RowGroups& groups = sums.groups;
  const RowKey key = groups.KeyAt(i);
  if (key == kNoRow) return 0;
  const int64_t span = ChunkSpan(sums.scope.layout.tables[TableOf(key)].dim, level);
  if (groups.KeyAt(i + span - 1) != key) return 0;
  const auto before = static_cast<uint32_t>(groups.Reach(i, -1) - 1);
  if (before % static_cast<uint32_t>(span) != 0) return 0;
  if (groups.KeyAt(i + 2 * span - 1) == key) return static_cast<int32_t>(span);
  return before > 0 ? static_cast<int32_t>(groups.Reach(i, 1)) : 0;
}

// A level-2 sum replaces the first level-1 sum that it covers.
template <int V>
__device__ __forceinline__ void SumChunk(const RowSums& sums, int64_t begin, int64_t end, int level,
                                         int dim) {
  for (int column = Lane() * V; column < dim; column += kWarp * V) {
    StoreFragment<Float32>(sums.chunk_sums, begin * kFloatsPerEntry + column,
                           sums.Sum<V>(begin, end, level - 1, dim, column));
  }
}

__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    SumLevel(RowSums sums, int level) {
  if (sums.scope.Spoilt()) return;
  const int32_t own = ChunkAt(sums, ThreadNumber(), level);
  const unsigned found = __ballot_sync(kAllLanes, own > 0);
  if (!found) return;
  const int64_t begin = ThreadNumber() - Lane() + __ffs(found) - 1;
  const int64_t end = begin + __shfl_sync(kAllLanes, own, __ffs(found) - 1);
  const int dim = sums.scope.layout.tables[TableOf(sums.groups.keys[begin])].dim;
  if (dim % 4 == 0) {
    SumChunk<4>(sums, begin, end, level, dim);
  } else {
    SumChunk<1>(sums, begin, end, level, dim);
  }
}

}  // namespace

RowSums SumHotRows(const Device& device, const Call& call, const Scope& scope,
                   const RowGroups& groups) {
  const RowSums sums{scope, groups, call.batches[0].format,
                     device.Allocate<float>(groups.count * kFloatsPerEntry)};
  for (int level = 1; level <= 2 && groups.count >= 2 * ChunkSpan(1, level); ++level) {
    Launch(device, SumLevel, {groups.count}, sums, level);
  }
  return sums;
}

}  // namespace tbe::gpu
