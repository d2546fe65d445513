// The calls that read table rows in the order of the ids.
#include <algorithm>

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/pieces.h"

namespace tbe::cpu {
namespace {

template <class Kernel>
FaultKey RunPieces(const Call& call, const Threads& threads, Kernel&& kernel) {
  for (const Table& table : call.tables) AdviseReused(table.data, table.rows * table.row_bytes);
  const Work work = CutIntoPieces(call);
  FirstFault fault;
  threads.For(work.bytes).Run(work.pieces.size(), [&](int64_t i) {
    fault.Add(kernel(work.pieces[i]));
  });
  return fault.key();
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
  return RunPieces(call, threads, ActiveKernels().lookup);
}

FaultKey Execute(const WeightGradCall& call, const Threads& threads) {
  const FaultKey fault = CheckOffsets(call);
  std::fill_n(call.weight_grad, call.batches[0].capacity, fault == kNoFault ? 0.0f : NotANumber());
  if (fault != kNoFault) return fault;
  const auto kernel = ActiveKernels().weight_grad;
  return RunPieces(call, threads,
                   [&](const Piece& piece) { return kernel(piece, call.weight_grad); });
}

}  // namespace tbe::cpu
