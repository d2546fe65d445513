// The calls that make and refresh serving tables.
#include <algorithm>
#include <vector>

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/pieces.h"

namespace tbe::cpu {
namespace {

template <class Codec>
FaultKey QuantizeRows(const QuantizeCall& call, int64_t begin, int64_t end) {
  constexpr int64_t kBlockElements = 4096, kMostRows = 16;  // For the first-level cache.
  const int64_t stride = CodeWords<Codec>(call.to.dim) * (32 / Codec::kBits);
  const int64_t rows = std::clamp<int64_t>(kBlockElements / stride, 1, kMostRows);
  std::vector<uint16_t> codes(rows * stride + kCacheLine), packed(codes.size());
  Table from = call.from, to = call.to;
  from.data = call.from.Row(begin);
  to.data = call.to.Row(begin);
  from.rows = end - begin;
  const int64_t refused =
      ActiveKernels().encode(from, to, call.half_scales, {rows, codes.data(), packed.data()});
  if (refused < 0) return kNoFault;
  return MakeFault(FaultKind::kUnquantizable, 0, *call.first_row + begin + refused);
}

}  // namespace

FaultKey Execute(const QuantizeCall& call, const Threads& threads) {
  const Table &from = call.from, &to = call.to;
  AdviseFresh(to.data, to.rows * to.row_bytes);
  // Large slices keep threads from faulting on the same huge page of the output.
  const Threads useful = threads.For(from.rows * from.row_bytes);
  const auto quantize =
      VisitQuantized(to.format, []<class Codec>(Codec) { return &QuantizeRows<Codec>; });
  FirstFault fault;
  useful.RunSlices(from.rows, from.rows / (4 * useful.count()) + 1,
                   [&](int64_t begin, int64_t end) { fault.Add(quantize(call, begin, end)); });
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

FaultKey Execute(const WriteRowsCall& call, const Threads&) {
  const Table table = call.table;
  const int64_t ahead = PrefetchDistance(2 * table.row_bytes);
  for (int64_t i = 0; i < call.count; ++i) {
    if (const int32_t later = call.rows[Min(i + ahead, call.count - 1)]; table.Holds(later))
      Prefetch<true>(table.Row(later), table.row_bytes);
    if (table.Holds(call.rows[i]))
      std::copy_n(call.values + i * table.row_bytes, table.row_bytes, table.Row(call.rows[i]));
  }
  return kNoFault;
}

}  // namespace tbe::cpu
