// The `_jax_tbe_cuda` extension module. Importing it makes no CUDA call.
#include "cuda/bindings.h"
#include "cuda/ops.h"

namespace tbe::gpu {
namespace {

struct Platform {
  template <class Binding>
  static auto Bind(Binding&& binding) {
    return std::move(binding)
        .template Ctx<ffi::PlatformStream<cudaStream_t>>()
        .template Ctx<ffi::ScratchAllocator>();
  }

  static void Make(const Copy& copy, cudaStream_t stream, ffi::ScratchAllocator&) {
    Check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDeviceToDevice, stream),
          "cudaMemcpyAsync");
  }

  // XLA takes scratch memory back when the handler returns, and hands it out again only to work
  // that comes later on the stream.
  template <class CallType>
  static void Run(const CallType& call, cudaStream_t stream, ffi::ScratchAllocator& scratch) {
    Execute(call, Device(stream, [&](size_t bytes) {
              const std::optional<void*> memory = scratch.Allocate(bytes, sizeof(uint4));
              if (!memory) throw std::bad_alloc();
              return *memory;
            }));
  }

  static void RunOnHost(Frame& frame, cudaStream_t stream, ffi::ScratchAllocator&) {
    ExecuteOnHost(frame, stream);
  }
};

}  // namespace

NB_MODULE(_jax_tbe_cuda, m) {
  DefineModule<Platform>(m);
  m.attr("BUILD") = TBE_CUDA_BUILD;
}

}  // namespace tbe::gpu
