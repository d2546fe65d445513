// The calls that make and refresh serving tables.
#include <algorithm>
#include <cstring>
#include <vector>

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/pieces.h"

namespace tbe::cpu {
namespace {

// Joins codes, lowest bits first, into out[bytes]. The compiler vectorizes the loop.
template <int kBits>
void Pack(const uint16_t* __restrict codes, int64_t bytes, uint8_t* __restrict out) {
  const auto pair = [&](int64_t i) {
    const auto both = Read<uint32_t>(codes + 2 * i);
    return (both | both >> (16 - kBits)) & 0xff;
  };
  for (int64_t i = 0; i < bytes; ++i) {
    out[i] = static_cast<uint8_t>(kBits == 8   ? codes[i]
                                  : kBits == 4 ? pair(i)
                                               : pair(2 * i) | pair(2 * i + 1) << 4);
  }
}

// Works through rows [begin, end) in blocks that stay in the first-level cache.
template <class Codec>
FaultKey QuantizeRows(const QuantizeCall& call, int64_t begin, int64_t end) {
  constexpr int64_t kBlockElements = 1024;
  const int64_t code_bytes = 4 * CodeWords<Codec>(call.to.dim),
                stride = code_bytes * 8 / Codec::kBits;
  const int64_t step = kBlockElements / stride + 1;
  std::vector<uint16_t> codes(step * stride);
  const Array<Fitted> fits(step);
  const Array<uint8_t> packed(step * code_bytes);
  FaultKey fault = kNoFault;
  Table block = call.from;
  for (; begin < end; begin += step) {
    block.data = call.from.Row(begin);
    block.rows = std::min(step, end - begin);
    const int64_t refused =
        ActiveKernels().encode(block, call.to.format, call.half_scales, &fits[0], codes.data());
    if (refused >= 0)
      fault =
          Min(fault, MakeFault(FaultKind::kUnquantizable, 0, *call.first_row + begin + refused));
    Pack<Codec::kBits>(codes.data(), block.rows * code_bytes, &packed[0]);
    for (int64_t r = 0; r < block.rows; ++r) {
      char* const out = call.to.Row(begin + r);
      std::memcpy(out, &packed[r * code_bytes], code_bytes);
      std::memcpy(out + code_bytes, &fits[r].header, 4 * Codec::kHeaderWords);
    }
  }
  return fault;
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

}  // namespace tbe::cpu
