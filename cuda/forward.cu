// The calls that read table rows in the order of the ids.
#include "cuda/ops.h"
#include "cuda/shares.cuh"

namespace tbe::gpu {
namespace {

// A reducer takes one unit's rows; `place` is an id's place in the unit.
template <int V>
struct Summing {
  Fragment<float, V> result = {};

  __device__ __forceinline__ void Add(const Fragment<float, V>& x, float weight, int32_t) {
#pragma unroll
    for (int v = 0; v < V; ++v) result[v] += weight * x[v];
  }
  __device__ __forceinline__ void StoreWinners(const Batch&, int64_t) const {}
};

template <int V>
struct Maximizing {
  Fragment<float, V> result = {};
  Fragment<int32_t, V> places = {};
  bool any = false;

  __device__ __forceinline__ void Add(const Fragment<float, V>& x, float, int32_t place) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (!any || Beats(x[v], result[v])) {
        result[v] = x[v];
        places[v] = place;
      }
    }
    any = true;
  }
  __device__ __forceinline__ void StoreWinners(const Batch& batch, int64_t index) const {
    if (!batch.winners) return;
#pragma unroll
    for (int v = 0; v < V; ++v) batch.winners[index + v] = any ? places[v] : -1;
  }
};

// A team streams through the ids of its units kInFlight at a time, across the ends of bags, so
// that bags of one id keep as many loads in flight as long ones.
template <class Codec, int V, class Reducer>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor - (V > 4))
    Pool(Scope scope, Batch batch, Shares shares) {
  if (scope.BadOffsets()) return;
  const Assignment own = Assign<V>(scope, batch, shares);
  if (own.begin == own.end) return;
  const auto start_of = [&](uint32_t unit) { return static_cast<uint32_t>(batch.UnitStart(unit)); };
  const uint32_t last = start_of(own.end);
  for (int column = own.team.member() * V; column < own.table.dim; column += own.team.size() * V) {
    uint32_t unit = own.begin, begin = start_of(unit), end = start_of(unit + 1);
    Reducer reducer;
    int32_t count = 0;
    bool bad = false;
    const auto end_unit = [&] {
      const float scale = bad ? NotANumber() : batch.Scale(count);
#pragma unroll
      for (int v = 0; v < V; ++v) reducer.result[v] *= scale;
      const int64_t index = own.feature.ValueIndex(unit) + column;
      VisitFormat(batch.format, [&](auto out) {
        StoreFragment<decltype(out), false>(batch.values, index, reducer.result);
      });
      reducer.StoreWinners(batch, index);
      reducer = Reducer();
      count = 0;
      bad = false;
      begin = end;
      if (++unit < own.end) end = start_of(unit + 1);
    };
    for (uint32_t i = begin; i < last; i += kInFlight) {
      int64_t ids[kInFlight];
      float weights[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        ids[k] = i + k < last ? batch.ids[i + k] : kPaddingId;
        weights[k] = i + k < last ? batch.Weight(i + k) : 0.0f;
      }
      int32_t rows[kInFlight];
      unsigned rejected = 0;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        rows[k] = own.Find(scope, ids[k]);
        if (rows[k] == Table::kOutside && batch.Rejects(ids[k])) rejected |= 1 << k;
      }
      RowPart<Codec, V> parts[kInFlight];
      unsigned held = 0, counted = 0;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (rows[k] >= 0) parts[k].Load(own.table.Row(rows[k]), own.table.dim, column);
        held |= (rows[k] >= 0) << k;
        counted |= (rows[k] != Table::kOutside) << k;
      }
      if (rejected && column == 0)
        scope.Report(MakeFault(FaultKind::kId, 0, i + __ffs(rejected) - 1));
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (i + k >= last) break;
        while (i + k >= end) end_unit();
        if (held >> k & 1) reducer.Add(parts[k].Decode(column), weights[k], i + k - begin);
        count += counted >> k & 1;
        bad |= rejected >> k & 1;
      }
    }
    while (unit < own.end) end_unit();
  }
}

// Writes what Pool does not: the unused tail of an unpooled output, or with bad offsets, all of it.
__global__ void FillOutput(Scope scope, Batch batch) {
  const bool bad = scope.BadOffsets();
  if (!bad && batch.pooled()) return;
  const int64_t begin = bad ? 0 : scope.layout.features[0].ValueIndex(batch.offsets[batch.bags]);
  ForEachItem(begin, batch.value_count, [&](int64_t i) {
    VisitFormat(batch.format, [&](auto out) {
      StoreFragment<decltype(out)>(batch.values, i,
                                   Fragment<float, 1>{{bad ? NotANumber() : 0.0f}});
    });
    if (batch.winners) batch.winners[i] = -1;
  });
}

// out[i] is the dot product of id i's row and its unit's cotangent; NaN in a bag with a bad id.
template <class Codec, int V>
__global__ void __launch_bounds__(kBlock, kBlocksPerMultiprocessor)
    Dot(Scope scope, Batch batch, Shares shares, float* out) {
  if (scope.BadOffsets()) return;
  const Assignment own = Assign<V>(scope, batch, shares);
  for (uint32_t unit = own.begin; unit < own.end; ++unit) {
    const auto begin = static_cast<uint32_t>(batch.UnitStart(unit));
    const auto end = static_cast<uint32_t>(batch.UnitStart(unit + 1));
    const float scale = UnitScale(batch, own.table, begin, end);
    const int64_t index = own.feature.ValueIndex(unit);
    bool bad = false;
    for (uint32_t i = begin; i < end; i += kInFlight) {
      const char* rows[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const int64_t id = i + k < end ? batch.ids[i + k] : kPaddingId;
        rows[k] = own.table.Holds(id) ? own.table.Row(id) : nullptr;
        if (rows[k] || !batch.Rejects(id) || bad) continue;
        bad = true;
        if (own.team.member() == 0) scope.Report(MakeFault(FaultKind::kId, 0, i + k));
      }
      float dots[kInFlight] = {};
      for (int column = own.team.member() * V; column < own.table.dim;
           column += own.team.size() * V) {
        Packed<Codec, V> packed[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (rows[k]) packed[k].LoadConstant(rows[k], column);
        }
        const auto cotangent = LoadValues<V>(batch.values, batch.format, index + column);
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          const auto x = packed[k].Decode();
#pragma unroll
          for (int v = 0; v < V; ++v) dots[k] += x[v] * cotangent[v];
        }
      }
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const float dot = own.team.Sum(dots[k]);
        if (rows[k] && own.team.member() == 0) out[i + k] = scale * dot;
      }
    }
    for (uint32_t i = begin; bad && own.team.member() == 0 && i < end; ++i) out[i] = NotANumber();
  }
}

__global__ void FillWeightGrad(Scope scope, int64_t count, float* out) {
  const float value = scope.BadOffsets() ? NotANumber() : 0.0f;
  ForEachItem(0, count, [&](int64_t i) { out[i] = value; });
}

}  // namespace

void Execute(const LookupCall& call, const Device& device) {
  const Batch& batch = call.batches[0];
  const SharePlan plan(device, call);
  const auto begun = Begin(device, call, plan.shares);
  const Scope& scope = std::get<Scope>(begun);
  plan.Each(std::get<Share*>(begun), [&](auto codec, auto width, Grid grid, Shares shares) {
    using Codec = decltype(codec);
    constexpr int V = decltype(width)::value;
    const auto sum = Pool<Codec, V, Summing<V>>, max = Pool<Codec, V, Maximizing<V>>;
    Launch(device, batch.pooling == Pooling::kMax ? max : sum, grid, scope, batch, shares);
  });
  Launch(device, FillOutput, {std::min(batch.value_count, device.resident_threads())}, scope,
         batch);
  Finish(device, call, scope);
}

void Execute(const WeightGradCall& call, const Device& device) {
  const Batch& batch = call.batches[0];
  const SharePlan plan(device, call);
  const auto begun = Begin(device, call, plan.shares);
  const Scope& scope = std::get<Scope>(begun);
  Launch(device, FillWeightGrad, Striding(device, batch.capacity), scope, batch.capacity,
         call.weight_grad);
  plan.Each(std::get<Share*>(begun), [&](auto codec, auto width, Grid grid, Shares shares) {
    if constexpr (!Quantized<decltype(codec)>) {
      Launch(device, Dot<decltype(codec), decltype(width)::value>, grid, scope, batch, shares,
             call.weight_grad);
    }
  });
  Finish(device, call, scope);
}

}  // namespace tbe::gpu
