// The calls that make and refresh serving tables.
#include <algorithm>

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/pieces.h"

namespace tbe::cpu {

FaultKey Execute(const QuantizeCall& call, const Threads& threads) {
  constexpr int64_t kSliceBytes = 1 << 20;
  const Table &from = call.from, &to = call.to;
  AdviseFresh(to.data, to.rows * to.row_bytes);
  FirstFault fault;
  threads.For(from.rows * from.row_bytes)
      .RunSlices(from.rows, kSliceBytes / from.row_bytes + 1, [&](int64_t begin, int64_t end) {
        const Array<uint16_t> codes(from.dim + kMostCodesPerWord);
        const int64_t refused =
            ActiveKernels().quantize(from, to, begin, end, call.half_scales, &codes[0]);
        if (refused >= 0)
          fault.Add(MakeFault(FaultKind::kUnquantizable, 0, *call.first_row + refused));
      });
  return fault.key();
}

FaultKey Execute(const FindRowsCall& call, const Threads&) {
  const Batch& batch = call.batches[0];
  std::fill_n(call.rows, batch.capacity, -1);
  if (const FaultKey fault = CheckOffsets(call); fault != kNoFault) return fault;
  for (int64_t i = 0; i < batch.offsets[batch.bags]; ++i) {
    const int64_t row = call.tables[0].Find(batch.ids[i]);
    if (row >= 0) call.rows[i] = static_cast<int32_t>(row);
    if (row == Table::kOutside && batch.Rejects(batch.ids[i]))
      return MakeFault(FaultKind::kId, 0, i);
  }
  return kNoFault;
}

}  // namespace tbe::cpu
