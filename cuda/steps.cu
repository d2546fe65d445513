#include "cuda/steps.cuh"

namespace tbe::gpu {
namespace {

// Runs as one block.
__global__ void Prepare(Scope scope, const Training* training, const Settings* settings,
                        int32_t settings_count, const int32_t* count, Step* steps,
                        int32_t* next_count) {
  const int32_t taken = *count;
  ForEachItem(0, settings_count, [&](int64_t i) {
    if (const FaultKey fault = CheckSettings(settings[i], i); fault != kNoFault)
      scope.Report(fault);
  });
  ForEachItem(0, scope.layout.table_count, [&](int64_t t) {
    if (training[t].kind == Training::kFrozen) return;
    steps[t] = MakeStep(training[t], static_cast<int>(t), settings, taken);
  });
  __syncthreads();
  // The atomic reads the fault past any stale cache line.
  if (threadIdx.x == 0)
    *next_count = SpoilsBatch(atomicMin(scope.fault, kNoFault)) ? taken : NextCount(taken);
}

}  // namespace

const Step* PrepareSteps(const Device& device, const UpdateCall& call, const Scope& scope,
                         const Training* training) {
  Step* const steps = device.Allocate<Step>(call.tables.size());
  Launch(device, Prepare, {kBlock}, scope, training, call.settings, call.settings_count, call.count,
         steps, call.next_count);
  return steps;
}

}  // namespace tbe::gpu
