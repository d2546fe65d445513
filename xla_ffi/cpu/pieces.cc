#include "xla_ffi/cpu/pieces.h"

#include "xla_ffi/cpu/kernels.h"

namespace tbe::cpu {
namespace {

constexpr int64_t kPieceBytes = 1 << 20;

template <class T>
bool NeverFall(const void* data, int64_t count) {
  const T* values = static_cast<const T*>(data);
  T falls = 0;  // No early exit, so that the loop is vectorized.
  for (int64_t i = 1; i < count; ++i) falls |= values[i] < values[i - 1];
  return !falls;
}

}  // namespace

FaultKey CheckOffsets(const Call& call) {
  for (size_t b = 0; b < call.batches.size(); ++b) {
    const Batch& batch = call.batches[b];
    const auto never_fall = batch.offsets.wide ? NeverFall<int64_t> : NeverFall<int32_t>;
    if (batch.OffsetIsValid(0) && batch.OffsetIsValid(batch.bags) &&
        never_fall(batch.offsets.data, batch.bags + 1)) {
      continue;
    }
    for (int64_t i = 0; i <= batch.bags; ++i) {
      if (!batch.OffsetIsValid(i)) return MakeFault(FaultKind::kOffset, b, i);
    }
  }
  return kNoFault;
}

Work CutIntoPieces(const Call& call) {
  Work work;
  for (const Feature& feature : call.features) {
    const Batch& batch = call.batches[feature.batch];
    const Table& table = call.tables[feature.table];
    // Each id reads a row and each unit writes one.
    const auto rows_before = [&](int64_t unit) { return batch.UnitStart(unit) + unit; };
    const int64_t row_bytes = kCacheLine + table.dim * int64_t{sizeof(float)};
    int64_t begin = batch.FirstUnit(feature.first_bag);
    const int64_t end = batch.FirstUnit(feature.end_bag());
    work.bytes += (rows_before(end) - rows_before(begin)) * row_bytes;
    while (begin < end) {
      const int64_t units =
          1 + LastAtMost(end - begin, rows_before(begin) + kPieceBytes / row_bytes,
                         [&](int64_t i) { return rows_before(begin + i + 1); });
      work.pieces.push_back({&batch, &feature, &table, begin, begin + units});
      begin += units;
    }
  }
  return work;
}

}  // namespace tbe::cpu
