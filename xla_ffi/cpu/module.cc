// The `_jax_tbe_cpu` extension module: the CPU's FFI targets, and the facts that Python shares
// with the kernels.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "xla_ffi/common/fault_log.h"
#include "xla_ffi/common/handlers.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/store/bindings.h"
#include "xla_ffi/store/calls.h"

namespace tbe::cpu {
namespace {

namespace nb = nanobind;

struct Platform {
  template <class Binding>
  static auto Bind(Binding&& binding) {
    return std::move(binding).template Ctx<ffi::ThreadPool>();
  }

  static Threads ThreadsOf(ffi::ThreadPool& pool) {
    return {std::max<int64_t>(pool.num_threads(), 1),
            [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  }

  static void Make(const Copy& copy, ffi::ThreadPool&) {
    std::memcpy(copy.to, copy.from, copy.bytes);
  }

  template <class CallType>
  static void Run(const CallType& call, ffi::ThreadPool& pool) {
    const Fault fault = Explain(Execute(call, ThreadsOf(pool)), call.layout(), call.move);
    Write(call.status, fault);
    if (call.record) RecordFault(fault);
  }

  static void RunOnHost([[maybe_unused]] Frame& frame, [[maybe_unused]] ffi::ThreadPool& pool) {
#if defined(__linux__)
    store::Serve(frame, ThreadsOf(pool));
#endif
  }
};

// For jax_tbe/optim/_kinds.py.
nb::list DescribeOptimizers() {
  nb::list optimizers;
  for (int kind = 0; kind < Optimizers::kSize; ++kind) {
    Visit(Optimizers{}, kind, [&]<class Optimizer>(Optimizer) {
      nb::list slots;
      for (const Slot& slot : Optimizer::kSlots) {
        if (slot.name) slots.append(nb::make_tuple(slot.name, slot.per_row, slot.squares));
      }
      optimizers.append(nb::make_tuple(Optimizer::kName, Optimizer::kElementwise, slots));
    });
  }
  return optimizers;
}

std::string DescribeStatus(const nb::bytes& status) {
  Require(status.size() == sizeof(Fault), "status: expected ", sizeof(Fault), " bytes, got ",
          status.size());
  return Describe(Read<Fault>(status.c_str()));
}

}  // namespace

NB_MODULE(_jax_tbe_cpu, m) {
  m.attr("INSTRUCTION_SET") = ActiveKernels().name;
  m.attr("CUDA_ABSENCE") = TBE_CUDA_ABSENCE;  // Why no CUDA module was built beside this one.
  m.attr("MAX_TABLES") = kMaxTables;
  m.attr("MAX_DIM") = kMaxDim;
  m.attr("MAX_COUNT") = kMaxCount;
  m.attr("SPOILT") = kSpoilt;
  m.attr("MAX_SETTINGS") = kMaxSettings;
  m.attr("STATUS_WORDS") = sizeof(Fault) / sizeof(int32_t);
  m.def("targets", [] { return Targets<Platform>(CpuCalls{}); });
  m.def("optimizers", DescribeOptimizers);
  m.def("describe", DescribeStatus);
  m.def("take_fault", TakeFault);
#if defined(__linux__)
  store::DefineModule(m.def_submodule("store"));
#endif
}

}  // namespace tbe::cpu
