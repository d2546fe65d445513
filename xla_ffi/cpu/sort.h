// A stable radix sort of entries by row.
#pragma once

#include <cstdint>

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/threads.h"

namespace tbe::cpu {

// Sorts entries[count], whose rows are at most `largest`, with the help of spare[count]. Returns
// whichever of the two holds the result.
Entry* SortByRow(Entry* entries, Entry* spare, int64_t count, uint32_t largest,
                 const Threads& threads);

}  // namespace tbe::cpu
