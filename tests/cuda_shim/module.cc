// The `_jax_tbe_cuda_shim` extension module: the CUDA handlers, as targets for XLA's CPU platform.
#include <memory>
#include <vector>

#include "cuda/bindings.h"
#include "cuda/ops.h"

namespace tbe::gpu {
namespace {

struct Platform {
  template <class Binding>
  static Binding&& Bind(Binding&& binding) {
    return std::move(binding);
  }

  static void Make(const Copy& copy) { std::memcpy(copy.to, copy.from, copy.bytes); }

  // Each allocation is a block of its own, so that the sanitizer guards it, and is filled with
  // bytes that make NaNs and wild indices.
  template <class CallType>
  static void Run(const CallType& call) {
    std::vector<std::unique_ptr<char[]>> blocks;
    Execute(call, Device(nullptr, [&](size_t bytes) {
              return std::memset(blocks.emplace_back(new char[bytes]).get(), 0xff, bytes);
            }));
  }

  static void RunOnHost(Frame& frame) { ExecuteOnHost(frame, nullptr); }
};

}  // namespace

NB_MODULE(_jax_tbe_cuda_shim, m) { DefineModule<Platform>(m); }

}  // namespace tbe::gpu
