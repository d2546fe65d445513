// Launching kernels, and finding one's place inside them.
#pragma once

#include "cuda/device.h"

namespace tbe::gpu {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 128;
inline constexpr int kWarpsPerBlock = kBlock / kWarp;
// Allows 80 registers a thread. Left to itself, the compiler spills some to fit more blocks.
inline constexpr int kBlocksPerMultiprocessor = 6;
inline constexpr unsigned kAllLanes = 0xffffffffu;
inline constexpr int kInFlight = 4;  // Loads that a thread issues before it uses the first.

__host__ __device__ constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Grid {
  int64_t threads;          // At least this many are launched; none if it is 0.
  int rows = 1;             // gridDim.y.
  size_t shared_bytes = 0;  // For each block.
};

// For a kernel that strides over `count` items with ForEachItem.
inline Grid Striding(const Device& device, int64_t count, int rows = 1) {
  return {std::min(count, CeilDiv(8 * device.resident_threads(), rows)), rows};
}

template <class... Parameters, class... Arguments>
void Launch(const Device& device, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.threads == 0) return;
  const int64_t blocks = CeilDiv(grid.threads, kBlock);
  Require(blocks <= INT32_MAX, "the call needs ", blocks, " thread blocks, which is too many");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks), grid.rows);
  config.blockDim = dim3(kBlock);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = device.stream();
  Check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

__device__ __forceinline__ int64_t ThreadNumber() {
  return int64_t{blockIdx.x} * kBlock + threadIdx.x;
}
__device__ __forceinline__ int64_t ThreadCount() { return int64_t{gridDim.x} * kBlock; }
__device__ __forceinline__ int Lane() { return threadIdx.x % kWarp; }

// The block's dynamic shared memory.
__device__ __forceinline__ float* SharedFloats() {
#if defined(__CUDACC__)
  extern __shared__ float4 memory[];
  return reinterpret_cast<float*>(memory);
#else
  return static_cast<float*>(shim::SharedMemory());
#endif
}

template <class Fn>
__device__ __forceinline__ void ForEachItem(int64_t begin, int64_t end, Fn&& fn) {
  for (int64_t i = begin + ThreadNumber(); i < end; i += ThreadCount()) fn(i);
}

// The lanes of a warp that share one row. Narrow rows take few lanes, so a warp holds many teams.
class Team {
 public:
  // For rows that are read in `vectors` loads.
  __host__ __device__ explicit Team(int vectors) {
    while ((1 << shift_) < vectors && (1 << shift_) < kWarp) ++shift_;
  }

  __host__ __device__ int size() const { return 1 << shift_; }
  __host__ __device__ int per_warp() const { return kWarp >> shift_; }
  __device__ int number() const { return Lane() >> shift_; }  // Within the warp.
  __device__ int member() const { return Lane() & (size() - 1); }

  // Every member must call these. All get the same bits, if `fn` is commutative.
  template <class Fn>
  __device__ __forceinline__ float Fold(float x, Fn&& fn) const {
    for (int step = size() / 2; step > 0; step /= 2) x = fn(x, __shfl_xor_sync(mask(), x, step));
    return x;
  }
  __device__ __forceinline__ float Sum(float x) const {
    return Fold(x, [](float a, float b) { return a + b; });
  }
  __device__ __forceinline__ float FromFirst(float x) const {
    return __shfl_sync(mask(), x, number() << shift_);
  }

 private:
  __device__ unsigned mask() const { return kAllLanes >> (kWarp - size()) << (number() << shift_); }

  int shift_ = 0;
};

}  // namespace tbe::gpu
