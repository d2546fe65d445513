// Stands in for CUDA, so that the real kernels and launch code run on the CPU. For tests only.
//
// Each thread of a block is a fiber. A warp operation or a barrier suspends it until all of the
// threads that it names have arrived. Blocks run one at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <tuple>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

// As on a GPU, these must be aligned; the sanitizer checks every access.
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// Those of the running fiber. One launch runs at a time.
inline dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum { cudaHostAllocPortable = 1, cudaHostAllocMapped = 2 };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace shim {

cudaError_t Run(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void* SharedMemory();
// Waits for the lanes in `mask`, and returns every lane's value. Aborts if they never all come.
const uint32_t* Exchange(unsigned mask, uint32_t value);
void Barrier();
[[noreturn]] void Fail(const char* why);

}  // namespace shim

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  const std::tuple<Parameters...> parameters(arguments...);
  return shim::Run(*config, [&] { std::apply(kernel, parameters); });
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

inline cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = 0;
  return cudaSuccess;
}

// So small a GPU makes small tests take the paths of large jobs.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1;
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t) {
  std::memset(data, byte, bytes);
  return cudaSuccess;
}

enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

inline cudaError_t cudaFreeHost(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  *memory = std::malloc(bytes);
  return cudaSuccess;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline unsigned long long atomicMin(unsigned long long* address, unsigned long long value) {
  const unsigned long long old = *address;
  if (value < old) *address = value;
  return old;
}

inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline void __threadfence_system() { __sync_synchronize(); }
inline void __syncthreads() { shim::Barrier(); }
inline void __syncwarp() { shim::Exchange(~0u, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  static_assert(sizeof(T) == sizeof(uint32_t));
  if (lane < 0 || lane > 31 || !(mask >> lane & 1)) shim::Fail("a shuffle reads outside its mask");
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, &shim::Exchange(mask, bits)[lane], sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int step) {
  return __shfl_sync(mask, value, (threadIdx.x % 32) ^ step);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint32_t* const votes = shim::Exchange(mask, vote);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= (mask >> lane & 1 & votes[lane]) << lane;
  return result;
}
