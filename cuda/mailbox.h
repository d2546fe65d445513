// How a kernel's fault reaches the host without the host waiting for it.
#pragma once

#include "xla_ffi/common/fault.h"

namespace tbe::gpu {

// In pinned host memory. A kernel fills an empty mailbox, and the host empties a full one.
struct Mailbox {
  Fault fault;
  volatile int32_t full;
};

// The mailbox of one GPU, at an address that both it and the host can use.
Mailbox* MailboxOf(int ordinal);

// Moves any faults that have arrived to RecordFault. Makes no CUDA call.
void CollectFaults();

}  // namespace tbe::gpu
