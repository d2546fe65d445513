#include "cuda/row_sums.cuh"

namespace tbe::gpu {
namespace {

constexpr int kChunkLoads = 8;

// A level-2 sum replaces the first level-1 sum that it covers. When rows are narrow, each team sums
// an equal part of the chunk, and the last one takes the remainder.
template <int V>
__device__ __forceinline__ void SumChunk(const RowSums& sums, int64_t begin, int32_t count,
                                         int level, int dim) {
  const Team team(dim / V);
  const int32_t part = ChunkSpan(dim, level) / team.per_warp(), skipped = team.number() * part;
  const int32_t own = team.number() + 1 == team.per_warp() ? count - skipped : part;
  for (int first = 0; first < dim; first += team.size() * V) {
    const int column = first + team.member() * V;
    Fragment<float, V> sum = {};
    if (column < dim) sum = sums.Sum<V, kChunkLoads>(begin + skipped, own, level - 1, dim, column);
#pragma unroll
    for (int v = 0; v < V; ++v) sum[v] = team.SumAcross(sum[v]);
    if (column < dim && team.number() == 0)
      StoreFragment<Float32>(sums.chunk_sums, begin * kFloatsPerEntry + column, sum);
  }
}

// A warp sums the chunk that starts in its window, if any: it can only be of the last entry's row.
// A window is as long as the level's shortest chunk.
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    SumLevel(RowSums sums, int level) {
  const RowGroups& groups = sums.groups;
  const int64_t window = ThreadNumber() / kWarp * ChunkSpan(1, level);
  const int64_t last = window + ChunkSpan(1, level) - 1;
  const RowKey key = groups.KeyAt(last);
  const auto spans = [&](int64_t span) {
    return (groups.KeyAt(last - span) == key) | (groups.KeyAt(last + span) == key);
  };
  if (sums.scope.Spoilt() | (key == kNoRow) | !spans(ChunkSpan(1, level))) return;
  const int dim = sums.scope.layout.tables[TableOf(key)].dim;
  const int32_t span = ChunkSpan(dim, level);
  const auto before = static_cast<int32_t>(groups.Reach(last, -1) - 1);
  const int64_t begin = last - before % span;
  if (begin < window) return;
  int32_t count = span;
  if (groups.KeyAt(begin + 2 * span - 1) != key) {
    if (before < span || groups.KeyAt(begin + span - 1) != key) return;
    count = static_cast<int32_t>(groups.Reach(begin, 1));
  }
  if (dim % 4 == 0) {
    SumChunk<4>(sums, begin, count, level, dim);
  } else {
    SumChunk<1>(sums, begin, count, level, dim);
  }
}

}  // namespace

RowSums SumHotRows(const Device& device, const Call& call, const Scope& scope,
                   const RowGroups& groups) {
  const RowSums sums{scope, groups, call.batches[0].format,
                     device.Allocate<float>(groups.count * kFloatsPerEntry)};
  for (int level = 1; level <= 2 && groups.count >= 2 * ChunkSpan(1, level); ++level) {
    Launch(device, SumLevel, {groups.count / ChunkSpan(1, level) * kWarp}, sums, level);
  }
  return sums;
}

}  // namespace tbe::gpu
