// The stream and the memory that XLA lends to one call.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <utility>

#include "xla_ffi/common/text.h"

namespace tbe::gpu {

inline void Check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(Text(what, ": ", cudaGetErrorString(status)));
}

class Device {
 public:
  // `allocate` returns memory, aligned to 16 bytes, that lasts for the work queued on `stream`
  // during this call. It throws if there is none.
  Device(cudaStream_t stream, std::function<void*(size_t)> allocate)
      : stream_(stream), allocate_(std::move(allocate)) {
    Check(cudaGetDevice(&ordinal_), "cudaGetDevice");
    Check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, ordinal_),
          "cudaDeviceGetAttribute");
  }

  cudaStream_t stream() const { return stream_; }
  int ordinal() const { return ordinal_; }
  // About how many threads of our kernels run at once.
  int64_t resident_threads() const { return int64_t{multiprocessors_} * 1024; }

  template <class T>
  T* Allocate(int64_t count) const {
    return static_cast<T*>(allocate_(std::max<int64_t>(count, 1) * sizeof(T)));
  }

  void SetBytes(void* data, int byte, int64_t bytes) const {
    if (bytes > 0) Check(cudaMemsetAsync(data, byte, bytes, stream_), "cudaMemsetAsync");
  }

 private:
  cudaStream_t stream_;
  std::function<void*(size_t)> allocate_;
  int ordinal_ = 0, multiprocessors_ = 0;
};

}  // namespace tbe::gpu
