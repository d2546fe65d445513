// The calls that make and refresh serving tables.
#include "cuda/fragments.cuh"
#include "cuda/ops.h"
#include "cuda/scope.cuh"

namespace tbe::gpu {
namespace {

// Few lanes share a row, since each of them works out its scale.
__host__ __device__ Team QuantizingTeam(int dim) { return Team((dim + 15) / 16); }

// A team takes a row, V columns to a load, and each member makes whole words of its codes.
template <class Source, class Codec, int V>
__global__ void Quantize(Scope scope, Table from, Table to, bool half_scales,
                         const int32_t* first_row) {
  constexpr int kPerWord = 32 / Codec::kBits;
  const int words = CodeWords<Codec>(from.dim);
  const Team team = QuantizingTeam(from.dim);
  const int64_t r = ThreadNumber() / kWarp * team.per_warp() + team.number();
  if (r >= from.rows) return;
  const auto at = [&](int column) { return LoadFragment<Source, V>(from.Row(r), column); };
  float low = INFINITY, high = -INFINITY, spoilt = 0.0f;
#pragma unroll 4
  for (int column = team.member() * V; column < from.dim; column += team.size() * V) {
    const auto x = at(column);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      low = Min(low, x[v]);
      high = Max(high, x[v]);
      spoilt += x[v] - x[v];  // Zero unless it is NaN or infinite.
    }
  }
  low = team.FromFirst(team.Fold(low, [](float a, float b) { return Min(a, b); }));
  high = team.FromFirst(team.Fold(high, [](float a, float b) { return Max(a, b); }));
  Fitted fit;
  const bool held = FitRow<Codec>(low, high, team.Sum(spoilt) == 0.0f, half_scales, fit);
  auto* const out = reinterpret_cast<uint32_t*>(to.Row(r));
  for (int w = team.member(); w < words; w += team.size()) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kPerWord; i += V) {
      if (w * kPerWord + i >= from.dim) break;
      const auto x = at(w * kPerWord + i);
#pragma unroll
      for (int v = 0; v < V; ++v)
        word |= Codec::template Code<1>((x[v] - fit.offset) * fit.factor) << (i + v) * Codec::kBits;
    }
    out[w] = word;
  }
  if (team.member() != 0) return;
#pragma unroll
  for (int w = 0; w < Codec::kHeaderWords; ++w) out[words + w] = fit.header.words[w];
  if (!held) scope.Report(MakeFault(FaultKind::kUnquantizable, 0, *first_row + r));
}

__global__ void FindRows(Scope scope, Batch batch, Table table, int32_t* rows) {
  const int64_t used = scope.BadOffsets() ? 0 : batch.offsets[batch.bags];
  ForEachItem(0, batch.capacity, [&](int64_t i) {
    const int64_t id = i < used ? batch.ids[i] : kPaddingId;
    const int64_t row = i < used ? table.Find(id) : Table::kOutside;
    rows[i] = static_cast<int32_t>(Max<int64_t>(row, -1));
    if (row == Table::kOutside && batch.Rejects(id)) scope.Report(MakeFault(FaultKind::kId, 0, i));
  });
}

}  // namespace

void Execute(const QuantizeCall& call, const Device& device) {
  const Scope scope = std::get<Scope>(Begin(device, call));
  VisitFormat(call.from.format, [&](auto source) {
    VisitQuantized(call.to.format, [&](auto codec) {
      using Codec = decltype(codec);
      using Source = decltype(source);
      const bool wide =
          call.from.dim % 4 == 0 && IsAligned(call.from.data, PartAlignment<Source>(4));
      const Grid grid{call.from.rows * QuantizingTeam(call.from.dim).size()};
      Launch(device, wide ? Quantize<Source, Codec, 4> : Quantize<Source, Codec, 1>, grid, scope,
             call.from, call.to, call.half_scales, call.first_row);
    });
  });
  Finish(device, call, scope);
}

void Execute(const FindRowsCall& call, const Device& device) {
  const Scope scope = std::get<Scope>(Begin(device, call));
  const Batch& batch = call.batches[0];
  Launch(device, FindRows, Striding(device, batch.capacity), scope, batch, call.tables[0],
         call.rows);
  Finish(device, call, scope);
}

}  // namespace tbe::gpu
