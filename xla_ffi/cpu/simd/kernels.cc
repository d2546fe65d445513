// Compiled once for each instruction set, with TBE_KERNELS, TBE_ISA_NAME and TBE_LANES defined.
// Shared code that it calls must be TBE_INLINE: the linker could otherwise hand this file's copy
// of a function to a CPU that cannot run it.
#include "xla_ffi/cpu/kernels.h"

#include "xla_ffi/cpu/simd/ads.h"
#include "xla_ffi/cpu/simd/list.h"
#include "xla_ffi/cpu/simd/move.h"
#include "xla_ffi/cpu/simd/pool.h"
#include "xla_ffi/cpu/simd/quantize.h"
#include "xla_ffi/cpu/simd/sum_and_update.h"
#include "xla_ffi/cpu/simd/update.h"

namespace tbe::cpu {

extern constinit const Kernels TBE_KERNELS = {
    .name = TBE_ISA_NAME,
    .never_fall = NeverFall,
    .all_valid = AllValid,
    .list_rows = ListRows,
    .list_bounds = ListBounds,
    .list_entries = ListEntries,
    .list_runs = ListRuns,
    .list_terms = ListTerms,
    .select_pool = SelectPool,
    .select_singles = SelectSingles,
    .pool_max = PoolMax,
    .dot = Dot,
    .sum_winners = SumWinners,
    .select_update = SelectUpdate,
    .select_sum_and_update = SelectSumAndUpdate,
    .store_rows = StoreRows,
    .convert_rows = ConvertRows,
    .squares = Squares,
    .encode = Encode,
    .check_bags = CheckBags,
    .copy_rows = CopyRows,
    .spoil = Spoil,
    .move_ads = MoveAds,
};

}  // namespace tbe::cpu
