// Serial stand-ins for the CUB algorithms that the kernels use. For tests only.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace cub {

// True if the call only asks for its scratch size.
inline bool AsksForSize(void* scratch, size_t& bytes) {
  bytes = 1;
  return !scratch;
}

template <class T>
struct DoubleBuffer {
  T* buffers[2];
  int selector = 0;

  DoubleBuffer(T* current, T* alternate) : buffers{current, alternate} {}
  T* Current() { return buffers[selector]; }
};

struct DeviceRadixSort {
  // Like the real one, it ignores the other bits and ruins the buffer that it does not select.
  template <class Key, class Value>
  static cudaError_t SortPairs(void* scratch, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int count, int low, int high,
                               cudaStream_t) {
    if (AsksForSize(scratch, bytes)) return cudaSuccess;
    if (high > static_cast<int>(8 * sizeof(Key)) || low >= high) shim::Fail("bad sort bits");
    std::vector<std::pair<uint64_t, int>> order(count);
    for (int i = 0; i < count; ++i)
      order[i] = {uint64_t{keys.Current()[i]} << (64 - high) >> (64 - high + low), i};
    std::sort(order.begin(), order.end());
    const auto move = [&](auto& buffer) {
      auto* const from = buffer.Current();
      buffer.selector ^= 1;
      for (int i = 0; i < count; ++i) buffer.Current()[i] = from[order[i].second];
      std::memset(from, 0xee, count * sizeof(*from));
    };
    move(keys);
    move(values);
    return cudaSuccess;
  }
};

struct DeviceScan {
  template <class T>
  static cudaError_t ExclusiveSum(void* scratch, size_t& bytes, T* in, T* out, int count,
                                  cudaStream_t) {
    if (AsksForSize(scratch, bytes)) return cudaSuccess;
    const std::vector<T> values(in, in + count);
    std::exclusive_scan(values.begin(), values.end(), out, T{0});
    return cudaSuccess;
  }
};

struct DeviceReduce {
  static cudaError_t Sum(void* scratch, size_t& bytes, const float* in, float* out, int count,
                         cudaStream_t) {
    if (!AsksForSize(scratch, bytes))
      *out = static_cast<float>(std::accumulate(in, in + count, 0.0));
    return cudaSuccess;
  }
};

}  // namespace cub
