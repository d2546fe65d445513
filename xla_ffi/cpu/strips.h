// Builds the `Strip`s that the pooling kernels read. Checking ids here, in a pass of its own,
// leaves those kernels with nothing to do but add rows.
#pragma once

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/pieces.h"

namespace tbe::cpu {

class StripStorage {
  Array<char> bytes_;

 public:
  StripStorage(int64_t most_rows, int64_t most_units);

  // Asks for the first of `count` rows. The kernels prefetch only those after them.
  void PrefetchFirst(int64_t count, int64_t row_bytes) const;

  // Once the arrays are filled in: adds the look-ahead rows and returns the strip. Weights and
  // scales that were not filled in are ones.
  struct Filled {
    bool weights = false, scales = false;
  };
  Strip Finish(int64_t units, int dim, Filled filled) const;

  const char** const rows;
  float *const weights, *const scales;
  int32_t *const bounds, *const starts, *const places;
};

// The table rows that a piece reads, without its padding and bad ids.
struct PieceStrip {
  explicit PieceStrip(const Piece& piece);

  StripStorage storage;
  Strip strip;
  FaultKey fault = kNoFault;
};

}  // namespace tbe::cpu
