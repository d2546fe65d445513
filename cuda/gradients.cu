// The calls that hand summed row gradients back to JAX. Each is one sink for Drain.
#include "cuda/algorithms.h"
#include "cuda/ops.h"
#include "cuda/row_sums.cuh"

namespace tbe::gpu {
namespace {

struct PlainSink {
  template <int V>
  __device__ void Prefetch(const RowGradient<V>&) const {}
  __device__ bool Aligned(int) const { return true; }
};

struct DenseSink : PlainSink {
  const Table* tables;

  template <int V>
  __device__ __forceinline__ void Take(const RowGradient<V>& gradient) const {
    const Table& table = tables[gradient.table];
    char* const row = table.Row(gradient.row);
    VisitFormat(table.format, [&](auto codec) {
      gradient.EachColumn([&](int column) {
        StoreFragment<decltype(codec), false>(row, column, gradient.At(column));
      });
    });
  }
};

struct NormSink : PlainSink {
  float* squares;  // One an entry; zero except where a row starts.

  template <int V>
  __device__ __forceinline__ void Take(const RowGradient<V>& gradient) const {
    const float total = gradient.Squares();
    if (gradient.team.member() == 0) squares[gradient.first_entry] = total;
  }
};

__global__ void TakeRoot(Scope scope, float* norm) {
  if (ThreadNumber() == 0) *norm = scope.Spoilt() ? NotANumber() : Sqrt(*norm);
}

struct CompactSink : PlainSink {
  const CompactRows* rows;
  const int32_t* ranks;        // For each entry, the distinct rows before it.
  const int32_t* first_ranks;  // The same for each table.

  template <int V>
  __device__ __forceinline__ void Take(const RowGradient<V>& gradient) const {
    const CompactRows out = rows[gradient.table];
    const int64_t place = ranks[gradient.first_entry] - first_ranks[gradient.table];
    if (gradient.team.member() == 0) out.ids[place] = static_cast<int32_t>(gradient.row);
    gradient.EachColumn([&](int column) {
      StoreFragment<Float32, false>(out.values, place * gradient.dim + column, gradient.At(column));
    });
  }
};

__global__ void MarkRowStarts(RowGroups groups, int32_t* marks) {
  ForEachItem(0, groups.count + 1, [&](int64_t i) { marks[i] = groups.StartsRow(i); });
}

__global__ void CheckCapacities(RowSums sums, const CompactRows* rows, const int32_t* ranks,
                                int32_t* first_ranks) {
  const auto rank_of = [&](int64_t table) {  // Of the first entry of this or a later table.
    return ranks[LastAtMost(sums.groups.count + 1, table - 1, [&](int64_t i) {
      return static_cast<int64_t>(sums.groups.keys[i - 1] >> 32);
    })];
  };
  ForEachItem(0, sums.scope.layout.table_count, [&](int64_t t) {
    first_ranks[t] = rank_of(t);
    const int64_t count = rank_of(t + 1) - first_ranks[t];
    if (count > rows[t].capacity) sums.scope.Report(MakeFault(FaultKind::kOverflow, t, count));
  });
}

__global__ void MarkIfSpoilt(Scope scope, int32_t* ids) {
  if (ThreadNumber() == 0 && scope.Spoilt()) ids[0] = kSpoilt;
}

}  // namespace

void Execute(const DenseGradCall& call, const Device& device) {
  for (const Table& table : call.tables)
    device.SetBytes(table.data, 0, table.rows * table.row_bytes);
  const auto [sums] = BeginBackward(device, call, Call::Tables::kWithData);
  Drain(device, call, sums, DenseSink{{}, sums.scope.layout.tables});
  Finish(device, call, sums.scope);
}

void Execute(const NormCall& call, const Device& device) {
  const auto [sums] = BeginBackward(device, call, Call::Tables::kAll);
  const auto count = static_cast<int32_t>(sums.groups.count + 1);
  float* const squares = device.Allocate<float>(count);
  device.SetBytes(squares, 0, count * sizeof(float));
  Drain(device, call, sums, NormSink{{}, squares});
  Sum(device, squares, count, call.norm);
  Launch(device, TakeRoot, {1}, sums.scope, call.norm);
  Finish(device, call, sums.scope);
}

void Execute(const CompactCall& call, const Device& device) {
  static_assert(kPaddingId == -1, "padding is written as bytes of all ones");
  device.SetBytes(call.rows[0].ids, 0xff, call.id_count * sizeof(int32_t));
  device.SetBytes(call.rows[0].values, 0, call.value_count * sizeof(float));
  const auto [sums, rows] = BeginBackward(device, call, Call::Tables::kAll, call.rows);
  const auto count = static_cast<int32_t>(sums.groups.count + 1);
  int32_t* const ranks = device.Allocate<int32_t>(count);
  int32_t* const first_ranks = device.Allocate<int32_t>(call.tables.size());
  Launch(device, MarkRowStarts, Striding(device, count), sums.groups, ranks);
  ExclusiveSum(device, ranks, count);
  Launch(device, CheckCapacities, Striding(device, call.tables.size()), sums, rows, ranks,
         first_ranks);
  Drain(device, call, sums, CompactSink{{}, rows, ranks, first_ranks});
  Launch(device, MarkIfSpoilt, {1}, sums.scope, call.rows[0].ids);
  Finish(device, call, sums.scope);
}

}  // namespace tbe::gpu
