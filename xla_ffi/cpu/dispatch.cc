// Chooses an instruction set at run time.
#include <cstdlib>
#include <string>
#include <vector>

#include "xla_ffi/common/text.h"
#include "xla_ffi/cpu/kernels.h"

namespace tbe::cpu {

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512;

namespace {

// Best first.
std::vector<const Kernels*> Supported() {
  std::vector<const Kernels*> sets;
#if defined(TBE_X86_VARIANTS)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&kernels_avx512);
  }
  if (avx2) sets.push_back(&kernels_avx2);
#endif
  sets.push_back(&kernels_baseline);
  return sets;
}

const Kernels& Choose() {
  const char* setting = std::getenv("JAX_TBE_ISA");
  const std::string wanted = setting ? setting : "";
  std::string names;
  for (const Kernels* set : Supported()) {
    if (wanted.empty() || wanted == set->name) return *set;
    names += Text(names.empty() ? "" : ", ", set->name);
  }
  throw std::invalid_argument(
      Text("JAX_TBE_ISA: expected one of ", names, " on this CPU, got '", wanted, "'"));
}

}  // namespace

const Kernels& ActiveKernels() {
  static const Kernels& kernels = Choose();
  return kernels;
}

}  // namespace tbe::cpu
