// The store's FFI target. Its calls are those of array tables, with empty tables and keys beside
// the ids; the keys' cache lines then take the ids' place, and the same CPU kernels run.
#pragma once

#include "xla_ffi/common/frame.h"
#include "xla_ffi/cpu/threads.h"

namespace tbe::store {

// Throws only if the frame is malformed. Any other failure is reported in the results.
void Serve(Frame& frame, const cpu::Threads& threads);

}  // namespace tbe::store
