#include "xla_ffi/cpu/pieces.h"

#include <algorithm>

namespace tbe::cpu {
namespace {

constexpr int64_t kLeastPieceBytes = 512 << 10, kMostPieceBytes = 8 << 20;

// Each id reads a row and each unit writes one.
int64_t RowsBefore(const Batch& batch, int64_t unit) { return batch.UnitStart(unit) + unit; }

}  // namespace

FaultKey CheckOffsets(const Call& call) {
  for (size_t b = 0; b < call.batches.size(); ++b) {
    const Batch& batch = call.batches[b];
    if (batch.OffsetIsValid(0) && batch.OffsetIsValid(batch.bags) &&
        ActiveKernels().never_fall(batch.offsets, batch.bags + 1)) {
      continue;
    }
    for (int64_t i = 0; i <= batch.bags; ++i) {
      if (!batch.OffsetIsValid(i)) return MakeFault(FaultKind::kOffset, b, i);
    }
  }
  return kNoFault;
}

Work CutIntoPieces(const Call& call, int64_t threads) {
  Work work;
  for (const Feature& feature : call.features) {
    const Batch& batch = call.batches[feature.batch];
    const int64_t rows = RowsBefore(batch, batch.FirstUnit(feature.end_bag())) -
                         RowsBefore(batch, batch.FirstUnit(feature.first_bag));
    work.bytes += rows * BytesPerRow(call.tables[feature.table]);
  }
  int64_t left = work.bytes;
  for (const Feature& feature : call.features) {
    const Batch& batch = call.batches[feature.batch];
    const Table& table = call.tables[feature.table];
    const int64_t row_bytes = BytesPerRow(table), end = batch.FirstUnit(feature.end_bag());
    for (int64_t begin = batch.FirstUnit(feature.first_bag); begin < end;) {
      const int64_t bytes = std::clamp(left / (4 * threads), kLeastPieceBytes, kMostPieceBytes);
      const int64_t before = RowsBefore(batch, begin);
      const int64_t units =
          1 + LastAtMost(end - begin, before + std::min(bytes / row_bytes, kMostPieceRows),
                         [&](int64_t i) { return RowsBefore(batch, begin + i + 1); });
      work.pieces.push_back({&batch, &feature, &table, begin, begin + units});
      begin += units;
      left -= (RowsBefore(batch, begin) - before) * row_bytes;
    }
  }
  return work;
}

}  // namespace tbe::cpu
