// Finds many ids in a pruned table at once.
#pragma once

#include "xla_ffi/common/layout.h"

namespace tbe::cpu {

// Writes table.Find(id) for `count` ids.
void FindPruned(const Table& table, Indices ids, int64_t first, int64_t count, int32_t* rows);

}  // namespace tbe::cpu
