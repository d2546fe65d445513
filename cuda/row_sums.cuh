// The sums of cotangents that make each distinct row's gradient.
//
// A hot row is first reduced in two levels by the warps of the windows of 32 sorted entries that it
// spans: level 1 sums chunks of entries, and level 2 sums chunks of those sums. Chunks count from
// the row's first entry, and their length depends only on the dim, so the order of additions is
// fixed. There are no float atomics.
#pragma once

#include "cuda/fragments.cuh"
#include "cuda/row_groups.cuh"

namespace tbe::gpu {

// A chunk's sum is kept in a scratch array, at its first entry, in the room of its own entries.
inline constexpr int kFloatsPerEntry = 4;
inline constexpr int kSumsPerChunk = 32;

// How many entries one sum of `level` covers. A row uses a level if it has two such chunks; the
// last chunk takes the remainder. A window holds the start of at most one chunk of a level.
__host__ __device__ __forceinline__ int32_t ChunkSpan(int dim, int level) {
  return Max(kWarp, (dim + kFloatsPerEntry - 1) / kFloatsPerEntry) *
         (level == 1 ? 1 : kSumsPerChunk);
}

struct RowSums {
  Scope scope;
  RowGroups groups;
  Format format;  // Of the cotangents.
  float* chunk_sums;

  // V columns of the sum of `count` entries: from their cotangents if `level` is 0, else from the
  // sums of that level.
  template <int V, int kLoads>
  __device__ __forceinline__ Fragment<float, V> Sum(int64_t begin, int32_t count, int level,
                                                    int dim, int column) const {
    if (level > 0) return SumChunks<V, kLoads>(begin, count, ChunkSpan(dim, level), column);
    return VisitFormat(format, [&](auto codec) {
      return SumCotangents<decltype(codec), V, kLoads>(groups.sources + begin, count, column);
    });
  }

 private:
  template <int V, int kLoads>
  __device__ __forceinline__ Fragment<float, V> SumChunks(int64_t begin, int32_t count,
                                                          int32_t span, int column) const {
    Fragment<float, V> sum = {};
    const float* const first = chunk_sums + begin * kFloatsPerEntry + column;
    const int32_t chunks = count / span;
    for (int32_t i = 0; i < chunks; i += kLoads) {
      Packed<Float32, V> parts[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        if (i + k < chunks) parts[k].Load(first, int64_t{(i + k) * span} * kFloatsPerEntry);
      }
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        const auto x = parts[k].Decode();
#pragma unroll
        for (int v = 0; v < V; ++v) sum[v] += x[v];
      }
    }
    return sum;
  }

  template <class Codec, int V, int kLoads>
  __device__ __forceinline__ Fragment<float, V> SumCotangents(const Source* sources, int32_t count,
                                                              int column) const {
    Fragment<float, V> sum = {};
    for (int32_t i = 0; i < count; i += kLoads) {
      Packed<Codec, V> parts[kLoads];
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        if (i + k >= count) break;
        parts[k].LoadUnaligned(sources[i + k].cotangent, column);
      }
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        if (i + k >= count) break;
        const Source source = sources[i + k];
        const auto x = parts[k].Decode();
        if (source.max_batch < 0) {
#pragma unroll
          for (int v = 0; v < V; ++v) sum[v] += source.scale * x[v];
        } else {
          const Batch& batch = scope.layout.batches[source.max_batch];
          const int32_t* const winners =
              batch.winners + (source.cotangent - batch.values) / sizeof(typename Codec::Stored) +
              column;
#pragma unroll
          for (int v = 0; v < V; ++v) sum[v] += winners[v] == source.place ? x[v] : 0.0f;
        }
      }
    }
    return sum;
  }
};

// Runs both levels of chunk sums.
RowSums SumHotRows(const Device& device, const Call& call, const Scope& scope,
                   const RowGroups& groups);

// Uploads the call and `extras`, then sorts its ids. Returns (RowSums, each extra's GPU copy).
template <class... T>
std::tuple<RowSums, T*...> BeginBackward(const Device& device, const Call& call, Call::Tables which,
                                         const std::vector<T>&... extras) {
  const GroupPlan plan(call, which);
  const auto make = [&](const Scope& scope, BatchStart* batch_starts, int64_t* first_keys,
                        T*... rest) {
    const RowGroups groups = GroupRows(device, call, scope, plan, batch_starts, first_keys);
    return std::tuple<RowSums, T*...>{SumHotRows(device, call, scope, groups), rest...};
  };
  return std::apply(make, Begin(device, call, plan.batch_starts, plan.first_keys, extras...));
}

}  // namespace tbe::gpu
