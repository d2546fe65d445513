// Compiled once for each instruction set, with TBE_KERNELS, TBE_ISA_NAME and TBE_LANES defined.
// Shared code that it calls must be TBE_INLINE: the linker could otherwise hand this file's copy
// of a function to a CPU that cannot run it.
#include "xla_ffi/cpu/kernels.h"

#include "xla_ffi/cpu/simd/backward.h"
#include "xla_ffi/cpu/simd/forward.h"

namespace tbe::cpu {

extern constinit const Kernels TBE_KERNELS = {
    .name = TBE_ISA_NAME,
    .lookup = Lookup,
    .weight_grad = WeightGrad,
    .select_sum = SelectSum,
    .select_update = SelectUpdate,
    .encode = Encode,
    .squares = Squares,
};

}  // namespace tbe::cpu
