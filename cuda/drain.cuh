// The end of every backward pass: each distinct row's summed gradient, handed to a sink.
//
// A warp owns the rows that start in its window of 32 sorted entries, so work is balanced by ids.
// It takes them a few at a time: it asks for all of their memory, sums all of their gradients, and
// then calls the sink once.
#pragma once

#include "cuda/row_sums.cuh"

namespace tbe::gpu {

// One distinct row's gradient. Each member of the team holds, and alone touches, its own columns.
template <int V>
struct RowGradient {
  Team team;
  int dim;
  int64_t row;
  int32_t first_entry, entries;
  float* values;  // [dim]; the sink may overwrite them.

  // Calls fn(column) for each of this thread's runs of V columns.
  template <class Fn>
  __device__ __forceinline__ void EachColumn(Fn&& fn) const {
#pragma unroll 1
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

// A row that starts in a window, and its entries.
struct alignas(16) RowRun {
  int32_t table, row, begin, count;
};

// Some rows of one table, shared between a warp's teams.
template <int V>
struct RowGradients {
  Team team;
  int table, dim;
  const RowRun* runs;
  int count;
  float* room;

  // Calls fn(gradient) for each of this team's rows, in all of its members together.
  template <class Fn>
  __device__ __forceinline__ void Each(Fn&& fn) const {
#pragma unroll 1
    for (int r = team.number(); r < count; r += team.per_warp()) {
      const RowRun run = runs[r];
      fn(RowGradient<V>{team, dim, run.row, run.begin, run.count, room + r * dim});
    }
  }
};

// Room for each warp's gradients: in shared memory after the runs, or for wide rows, in `spill`.
struct GradientRoom {
  int floats_per_warp;
  float* spill;
};

// Gives the sink `count` rows of one table.
template <int V, class Sink>
__device__ __forceinline__ void TakeRows(const RowSums& sums, const Sink& sink, const RowRun* runs,
                                         int count, float* room, int room_floats) {
  const int table = runs[0].table, dim = sums.scope.layout.tables[table].dim;
  const int most = room_floats / dim;
  for (int done = 0; done < count; done += most) {
    const RowGradients<V> rows{Team(dim / V),           table, dim, runs + done,
                               Min(most, count - done), room};
    const RowRun last = rows.runs[rows.count - 1];
    const int32_t own = last.begin / kWarp * kWarp + Lane();  // This lane's entry of the window.
    if (own >= rows.runs[0].begin && own < last.begin + Min(last.count, kInFlight))
      Prefetch(sums.groups.sources[own].cotangent, dim * ElementBytes(sums.format));
    if (Lane() < rows.count) sink.Prefetch(table, rows.runs[Lane()].row);
    rows.Each([&](const RowGradient<V>& gradient) {
      const int level =
          (gradient.entries >= 2 * ChunkSpan(dim, 1)) + (gradient.entries >= 2 * ChunkSpan(dim, 2));
      gradient.EachColumn([&](int column) {
        StoreFragment<Float32>(
            gradient.values, column,
            sums.Sum<V, kInFlight>(gradient.first_entry, gradient.entries, level, dim, column));
      });
    });
    sink.Take(rows);
  }
}

// Lists the rows that start in the window around entry `own`, and returns how many do.
__device__ __forceinline__ int ListRuns(const RowGroups& groups, int64_t own, RowRun* runs) {
  const RowKey key = groups.KeyAt(own);
  const unsigned changes = __ballot_sync(kAllLanes, key != groups.KeyAt(own - 1));
  const unsigned starts = changes & __ballot_sync(kAllLanes, key != kNoRow);
  if (!starts) return 0;
  const int64_t last = own - Lane() + kWarp - 1;
  const auto beyond =
      static_cast<int32_t>(groups.KeyAt(last) == kNoRow ? 1 : groups.Reach(last, 1));
  if (starts >> Lane() & 1) {
    const unsigned later = changes >> Lane() >> 1;
    runs[__popc(starts & ((1u << Lane()) - 1))] = {
        TableOf(key), static_cast<int32_t>(RowOf(key)), static_cast<int32_t>(own),
        later ? __ffs(later) : kWarp - 1 - Lane() + beyond};
  }
  __syncwarp();
  return __popc(starts);
}

// A Sink has Aligned(table), whether its memory for the table takes 16-byte accesses;
// Prefetch(table, row), which one lane calls; and Take(rows), which the whole warp calls.
template <class Sink>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor - 1)
    DrainRows(RowSums sums, GradientRoom rooms, Sink sink) {
  if (sums.scope.Spoilt()) return;
  RowRun* const all_runs = reinterpret_cast<RowRun*>(SharedFloats());
  RowRun* const runs = all_runs + threadIdx.x / kWarp * kWarp;
  const int floats = rooms.floats_per_warp;
  float* const room =
      rooms.spill ? rooms.spill + ThreadNumber() / kWarp * floats
                  : reinterpret_cast<float*>(all_runs + kBlock) + threadIdx.x / kWarp * floats;
  for (uint32_t own = ThreadNumber(); own - Lane() < sums.groups.count; own += ThreadCount()) {
    const int count = ListRuns(sums.groups, own, runs);
    for (int done = 0, same; done < count; done += same) {
      const int table = runs[done].table;
      same = __popc(__ballot_sync(kAllLanes, Lane() < count && runs[Lane()].table == table));
      if (sums.scope.layout.tables[table].dim % 4 == 0 && sink.Aligned(table)) {
        TakeRows<4>(sums, sink, runs + done, same, room, floats);
      } else {
        TakeRows<1>(sums, sink, runs + done, same, room, floats);
      }
      __syncwarp();  // The next table divides the room between the lanes in another way.
    }
  }
}

template <class Sink>
void Drain(const Device& device, const Call& call, const RowSums& sums, const Sink& sink) {
  constexpr int kSharedFloats = 1024;  // For a warp; more would keep warps off the GPU.
  constexpr int64_t kMostSpillFloats = 16 << 20;
  GradientRoom rooms{kSharedFloats, nullptr};
  for (const Table& table : call.tables) {
    rooms.floats_per_warp = std::max(rooms.floats_per_warp, (table.dim + 3) / 4 * 4);
  }
  Grid grid{sums.groups.count, 1, kBlock * sizeof(RowRun)};
  if (rooms.floats_per_warp == kSharedFloats) {
    grid.shared_bytes += kWarpsPerBlock * kSharedFloats * sizeof(float);
  } else {
    grid.threads = std::min({grid.threads, device.resident_threads(),
                             kMostSpillFloats / rooms.floats_per_warp * kWarp});
    rooms.spill = device.Allocate<float>(CeilDiv(grid.threads, kBlock) * kWarpsPerBlock *
                                         rooms.floats_per_warp);
  }
  Launch(device, DrainRows<Sink>, grid, sums, rooms, sink);
}

}  // namespace tbe::gpu
