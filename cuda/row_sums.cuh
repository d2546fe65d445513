// The second half of every backward pass: each distinct row's summed gradient, handed to a sink.
//
// A warp owns the rows that start in its window of 32 sorted entries, so work is balanced by ids.
// A hot row is first reduced in two levels by the warps of the windows that it spans: level 1 sums
// chunks of entries, and level 2 sums chunks of those sums. Chunks count from the row's first
// entry, and their length depends only on the dim, so the order of additions is fixed. There are
// no float atomics.
#pragma once

#include "cuda/fragments.cuh"
#include "cuda/row_groups.cuh"

namespace tbe::gpu {

// A chunk's sum is kept in a scratch array, at its first entry, in the room of its own entries.
inline constexpr int kFloatsPerEntry = 4;
inline constexpr int kSumsPerChunk = 32;

// How many entries one sum of `level` covers. A row uses a level if it has two such chunks; the
// last chunk takes the remainder. A window holds the start of at most one chunk of a level.
__host__ __device__ __forceinline__ int64_t ChunkSpan(int dim, int level) {
  return Max<int64_t>(kWarp, CeilDiv(dim, kFloatsPerEntry)) * (level == 1 ? 1 : kSumsPerChunk);
}

struct RowSums {
  Scope scope;
  RowGroups groups;
  Format format;  // Of the cotangents.
  float* chunk_sums;

  // V columns of the sum of entries [begin, end): from their cotangents if `level` is 0, else from
  // the sums of that level.
  template <int V>
  __device__ __forceinline__ Fragment<float, V> Sum(int64_t begin, int64_t end, int level, int dim,
                                                    int column) const {
    if (level > 0) return SumChunks<V>(begin, end, ChunkSpan(dim, level), column);
    return VisitFormat(
        format, [&](auto codec) { return SumCotangents<decltype(codec), V>(begin, end, column); });
  }

 private:
  template <int V>
  __device__ __forceinline__ Fragment<float, V> SumChunks(int64_t begin, int64_t end, int64_t span,
                                                          int column) const {
    Fragment<float, V> sum = {};
    for (int64_t i = begin; i + span <= end; i += kInFlight * span) {
      Packed<Float32, V> parts[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (i + (k + 1) * span <= end)
          parts[k].Load(chunk_sums, (i + k * span) * kFloatsPerEntry + column);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const auto x = parts[k].Decode();
#pragma unroll
        for (int v = 0; v < V; ++v) sum[v] += x[v];
      }
    }
    return sum;
  }

  template <class Codec, int V>
  __device__ __forceinline__ Fragment<float, V> SumCotangents(int64_t begin, int64_t end,
                                                              int column) const {
    Fragment<float, V> sum = {};
    const Source* const sources = groups.sources + begin;
    const auto count = static_cast<int32_t>(end - begin);
    for (int32_t i = 0; i < count; i += kInFlight) {
      Packed<Codec, V> parts[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (i + k < count) parts[k].LoadUnaligned(sources[i + k].cotangent, column);
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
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

// One distinct row's gradient. Each member of the team holds, and alone touches, its own columns.
template <int V>
struct RowGradient {
  Team team;
  int table, dim;
  int64_t row;
  int64_t first_entry;
  float* values;  // [dim]; the sink may overwrite them.

  // Calls fn(column) for each of this thread's runs of V columns.
  template <class Fn>
  __device__ __forceinline__ void EachColumn(Fn&& fn) const {
    for (int column = team.member() * V; column < dim; column += team.size() * V) fn(column);
  }

  __device__ __forceinline__ Fragment<float, V> At(int column) const {
    return LoadFragment<Float32, V>(values, column);
  }

  __device__ __forceinline__ float Squares() const {
    float squares = 0.0f;
    EachColumn([&](int column) {
      const auto x = At(column);
#pragma unroll
      for (int v = 0; v < V; ++v) squares += x[v] * x[v];
    });
    return team.Sum(squares);
  }
};

// Room for each warp's gradients: in shared memory, or for very wide rows, in `spill`.
struct GradientRoom {
  int floats_per_warp;
  float* spill;
};

// Gives the sink the rows of one table that start at the lanes in `starts` of a window.
template <int V, class Sink>
__device__ __forceinline__ void TakeRows(const RowSums& sums, const Sink& sink, int table,
                                         int64_t window, unsigned starts, float* room) {
  const int dim = sums.scope.layout.tables[table].dim;
  const Team team(dim / V);
  for (int skip = team.number(); true; skip = team.per_warp()) {
    for (; skip > 0 && starts; --skip) starts &= starts - 1;
    if (!starts) break;
    const int64_t begin = window + __ffs(starts) - 1;
    const RowGradient<V> gradient{
        team, table, dim, RowOf(sums.groups.keys[begin]), begin, room + team.number() * dim};
    sink.Prefetch(gradient);
    const int64_t length = sums.groups.Reach(begin, 1);
    const int level = (length >= 2 * ChunkSpan(dim, 1)) + (length >= 2 * ChunkSpan(dim, 2));
    gradient.EachColumn([&](int column) {
      StoreFragment<Float32>(gradient.values, column,
                             sums.Sum<V>(begin, begin + length, level, dim, column));
    });
    sink.Take(gradient);
  }
}

// A Sink has Aligned(table), whether its memory for the table takes 16-byte accesses, and
// Prefetch(gradient) and Take(gradient), which all members of a team call together.
template <class Sink>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    DrainRows(RowSums sums, GradientRoom rooms, Sink sink) {
  if (sums.scope.Spoilt()) return;
  float* const room = rooms.spill ? rooms.spill + ThreadNumber() / kWarp * rooms.floats_per_warp
                                  : SharedFloats() + threadIdx.x / kWarp * rooms.floats_per_warp;
  for (int64_t window = ThreadNumber() - Lane(); window < sums.groups.count;
       window += ThreadCount()) {
    const int own_table = TableOf(sums.groups.KeyAt(window + Lane()));
    unsigned left = __ballot_sync(kAllLanes, sums.groups.StartsRow(window + Lane()));
    while (left) {
      const int table = __shfl_sync(kAllLanes, own_table, __ffs(left) - 1);
      const unsigned starts = left & __ballot_sync(kAllLanes, own_table == table);
      left &= ~starts;
      if (sums.scope.layout.tables[table].dim % 4 == 0 && sink.Aligned(table)) {
        TakeRows<4>(sums, sink, table, window, starts, room);
      } else {
        TakeRows<1>(sums, sink, table, window, starts, room);
      }
      __syncwarp();  // The next table divides the room between the lanes in another way.
    }
  }
}

template <class Sink>
void Drain(const Device& device, const Call& call, const RowSums& sums, const Sink& sink) {
  constexpr int kMostSharedFloats = 1024;  // For a warp; more would keep warps off the GPU.
  constexpr int64_t kMostSpillFloats = 16 << 20;
  GradientRoom rooms{4 * kWarp, nullptr};
  for (const Table& table : call.tables) {
    rooms.floats_per_warp = std::max(rooms.floats_per_warp, (table.dim + 3) / 4 * 4);
  }
  Grid grid{sums.groups.count};
  if (rooms.floats_per_warp <= kMostSharedFloats) {
    grid.shared_bytes = kWarpsPerBlock * rooms.floats_per_warp * sizeof(float);
  } else {
    grid.threads = std::min({grid.threads, device.resident_threads(),
                             kMostSpillFloats / rooms.floats_per_warp * kWarp});
    rooms.spill = device.Allocate<float>(CeilDiv(grid.threads, kBlock) * kWarpsPerBlock *
                                         rooms.floats_per_warp);
  }
  Launch(device, DrainRows<Sink>, grid, sums, rooms, sink);
}

}  // namespace tbe::gpu
