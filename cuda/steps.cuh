// What an optimizer step works out once for each table, from values that live on the GPU.
#pragma once

#include "cuda/scope.cuh"

namespace tbe::gpu {

// Checks the settings and writes the next step count, so it must follow the checks of the ids.
// Returns a Step for each trained table.
const Step* PrepareSteps(const Device& device, const UpdateCall& call, const Scope& scope,
                         const Training* training);

}  // namespace tbe::gpu
