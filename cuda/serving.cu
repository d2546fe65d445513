// The calls that make and refresh serving tables.
#include "cuda/fragments.cuh"
#include "cuda/ops.h"
#include "cuda/scope.cuh"

namespace tbe::gpu {
namespace {

// A team takes a row, and each member makes whole words of its codes.
template <class Source, class Codec>
__global__ void Quantize(Scope scope, Table from, Table to, bool half_scales,
                         const int32_t* first_row) {
  constexpr int kPerWord = 32 / Codec::kBits;
  const int words = CodeWords<Codec>(from.dim);
  const Team team(words);
  const int64_t r = ThreadNumber() / kWarp * team.per_warp() + team.number();
  if (r >= from.rows) return;
  const auto at = [&](int column) { return LoadFragment<Source, 1>(from.Row(r), column)[0]; };
  float low = at(0), high = low, spoilt = 0.0f;
  for (int column = team.member(); column < from.dim; column += team.size()) {
    const float x = at(column);
    low = Min(low, x);
    high = Max(high, x);
    spoilt += x - x;  // Zero unless x is NaN or infinite.
  }
  low = team.FromFirst(team.Fold(low, [](float a, float b) { return Min(a, b); }));
  high = team.FromFirst(team.Fold(high, [](float a, float b) { return Max(a, b); }));
  Fitted fit;
  const bool held = FitRow<Codec>(low, high, team.Sum(spoilt) == 0.0f, half_scales, fit);
  auto* const out = reinterpret_cast<uint32_t*>(to.Row(r));
  for (int w = team.member(); w < words; w += team.size()) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      if (w * kPerWord + i >= from.dim) break;
      word |= Codec::template Code<1>((at(w * kPerWord + i) - fit.offset) * fit.factor)
              << i * Codec::kBits;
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
      const Grid grid{call.from.rows * Team(CodeWords<Codec>(call.from.dim)).size()};
      Launch(device, Quantize<decltype(source), Codec>, grid, scope, call.from, call.to,
             call.half_scales, call.first_row);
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
