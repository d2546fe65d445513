// The calls that read table rows in the order of the ids.
#include <algorithm>
#include <cmath>

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/pieces.h"
#include "xla_ffi/cpu/strips.h"

namespace tbe::cpu {
namespace {

// Calls kernel(piece, its strip, its values) for every piece of the call.
template <class Kernel>
FaultKey RunPieces(const Call& call, const Threads& threads, Kernel&& kernel) {
  for (const Table& table : call.tables) AdviseReused(table.data, table.rows * table.row_bytes);
  const Work work = CutIntoPieces(call, threads.count());
  FirstFault fault;
  threads.For(work.bytes).Run(work.pieces.size(), [&](int64_t i) {
    const Piece& piece = work.pieces[i];
    const PieceStrip rows(piece);
    fault.Add(rows.fault);
    const Format format = piece.batch->format;
    char* const values =
        piece.batch->values + piece.feature->ValueIndex(piece.begin) * ElementBytes(format);
    kernel(piece, rows.strip,
           Values{values, piece.feature->stride, format, work.bytes > kCacheBytes});
  });
  return fault.key();
}

void Pool(const Piece& piece, const Strip& strip, Values out) {
  const Kernels& kernels = ActiveKernels();
  const Batch& batch = *piece.batch;
  const Format format = piece.table->format;
  if (batch.pooling != Pooling::kMax) {
    return (strip.singles ? kernels.select_singles(format, strip.dim, out.format)
                          : kernels.select_pool(format, strip.dim))(strip, out);
  }
  kernels.pool_max(
      strip, format, out,
      batch.winners ? batch.winners + piece.feature->ValueIndex(piece.begin) : nullptr);
}

bool FitsKernels(const Table& table) {
  return !IsQuantized(table.format) || VisitQuantized(table.format, [&]<class Codec>(Codec) {
    return table.dim >= 4 && table.dim * Codec::kBits % 8 == 0;
  });
}

// Pools a quantized table's padding along with its columns, then drops it.
void PoolPadded(const Piece& piece, const Strip& strip, Values out) {
  Strip padded = strip;
  padded.dim = (strip.dim + 3) / 4 * 4;
  const Array<float> rows(strip.units * padded.dim);
  Pool(piece, padded, {reinterpret_cast<char*>(&rows[0]), padded.dim, Format::kFloat32});
  const Table block{out.data,  strip.units, out.stride * ElementBytes(out.format),
                    strip.dim, out.format,  {}};
  ActiveKernels().convert_rows(&rows[0], padded.dim, block);
}

}  // namespace

FaultKey Execute(const LookupCall& call, const Threads& threads) {
  const Batch& batch = call.batches[0];
  if (const FaultKey fault = CheckOffsets(call); fault != kNoFault) {
    Fill(batch.values, batch.format, 0, batch.value_count, NotANumber());
    if (batch.winners) std::fill_n(batch.winners, batch.value_count, -1);
    return fault;
  }
  const int64_t element_bytes = ElementBytes(batch.format);
  AdviseFresh(batch.values, batch.value_count * element_bytes);
  if (!batch.pooled()) {
    const int64_t used = call.features[0].ValueIndex(batch.offsets[batch.bags]);
    Zero(batch.values + used * element_bytes, (batch.value_count - used) * element_bytes, threads);
  }
  return RunPieces(call, threads, [&](const Piece& piece, const Strip& strip, Values out) {
    (FitsKernels(*piece.table) ? Pool : PoolPadded)(piece, strip, out);
  });
}

FaultKey Execute(const WeightGradCall& call, const Threads& threads) {
  const FaultKey fault = CheckOffsets(call);
  std::fill_n(call.weight_grad, call.batches[0].capacity, fault == kNoFault ? 0.0f : NotANumber());
  if (fault != kNoFault) return fault;
  return RunPieces(call, threads, [&](const Piece& piece, const Strip& strip, Values cotangent) {
    const Array<float> dots(piece.id_count());
    ActiveKernels().dot(strip, piece.table->format, cotangent, &dots[0]);
    for (int64_t unit = 0; unit < strip.units; ++unit) {
      float* const out = call.weight_grad + piece.batch->UnitStart(piece.begin + unit);
      for (int64_t i = strip.bounds[unit]; i < strip.bounds[unit + 1]; ++i) {
        out[strip.Place(unit, i)] = dots[i];
      }
      if (std::isnan(strip.scales[unit])) {
        std::fill(out, call.weight_grad + piece.batch->UnitStart(piece.begin + unit + 1),
                  NotANumber());
      }
    }
  });
}

}  // namespace tbe::cpu
