// Checks a call's offsets and cuts its features into tasks.
#pragma once

#include <vector>

#include "xla_ffi/common/calls.h"
#include "xla_ffi/cpu/kernels.h"

namespace tbe::cpu {

// Unless one bag has more. With this many, a piece's strip stays in the second-level cache.
inline constexpr int64_t kMostPieceRows = 8192;

// Some consecutive units of one feature.
struct Piece {
  const Batch* batch;
  const Feature* feature;
  const Table* table;
  int64_t begin, end;

  int64_t first_id() const { return batch->UnitStart(begin); }
  int64_t id_count() const { return batch->UnitStart(end) - first_id(); }
  FaultKey BadId(int64_t position) const {
    return MakeFault(FaultKind::kId, feature->batch, position);
  }
};

// Nothing else may use a call's offsets until this has returned kNoFault.
FaultKey CheckOffsets(const Call& call);

// About how much memory one id or unit moves.
inline int64_t BytesPerRow(const Table& table) {
  return kCacheLine + table.dim * int64_t{sizeof(float)};
}

struct Work {
  std::vector<Piece> pieces;  // In the order of their ids.
  int64_t bytes = 0;          // About how much memory a lookup of them all moves.
};

// Pieces start large, since each begins with a wait for memory, and shrink so that the threads end
// together. No result may depend on where the cuts fall.
Work CutIntoPieces(const Call& call, int64_t threads);

}  // namespace tbe::cpu
