// The CPU's implementation of each call. Each returns the fault to report, if any.
#pragma once

#include "xla_ffi/common/calls.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/threads.h"

namespace tbe::cpu {

FaultKey Execute(const LookupCall& call, const Threads& threads);
FaultKey Execute(const WeightGradCall& call, const Threads& threads);
FaultKey Execute(const DenseGradCall& call, const Threads& threads);
FaultKey Execute(const NormCall& call, const Threads& threads);
FaultKey Execute(const CompactCall& call, const Threads& threads);
FaultKey Execute(const QuantizeCall& call, const Threads& threads);
FaultKey Execute(const FindRowsCall& call, const Threads& threads);
FaultKey Execute(const WriteRowsCall& call, const Threads& threads);
FaultKey Execute(const MoveCall& call, const Threads& threads);
inline FaultKey Execute(const ReportCall& call, const Threads&) { return KeyOfWords(call.words); }

// `stepped` hears of each row once, after its step, on any thread.
using Stepped = std::function<void(int64_t table, RowUses)>;
FaultKey Execute(const UpdateCall& call, const Threads& threads, const Stepped& stepped = {});

}  // namespace tbe::cpu
