// Checks a call's offsets and cuts its features into tasks of about equal work.
#pragma once

#include <vector>

#include "xla_ffi/common/calls.h"
#include "xla_ffi/cpu/kernels.h"

namespace tbe::cpu {

// Nothing else may use a call's offsets until this has returned kNoFault.
FaultKey CheckOffsets(const Call& call);

struct Work {
  std::vector<Piece> pieces;  // In the order of their ids.
  int64_t bytes = 0;          // About how much memory a lookup of them all moves.
};

Work CutIntoPieces(const Call& call);

}  // namespace tbe::cpu
