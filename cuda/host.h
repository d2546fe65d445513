// Calls that a GPU program hands to the CPU: those of an SSD store.
#pragma once

#include <cuda_runtime.h>

#include "xla_ffi/common/calls.h"

namespace tbe::gpu {

void SetHostEntry(HostEntry entry);

// Copies the operands out, waits for the stream, runs the entry, and copies the results back.
void ExecuteOnHost(Frame& frame, cudaStream_t stream);

}  // namespace tbe::gpu
