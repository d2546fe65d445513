#include "cuda/host.h"

#include <atomic>
#include <mutex>

#include "cuda/device.h"

namespace tbe::gpu {
namespace {

std::atomic<HostEntry> host_entry;

// Pinned memory is slow to get, so the largest block so far is kept until the process ends.
std::mutex staging_mutex;
void* staging = nullptr;  // Guarded by staging_mutex.
int64_t staging_bytes = 0;

int64_t BytesOf(const Buffer& buffer) { return buffer.size() * buffer.element_bytes; }
int64_t RoomFor(const Buffer& buffer) { return (BytesOf(buffer) + 63) / 64 * 64; }

void Transfer(const Buffer& to, const Buffer& from, cudaMemcpyKind kind, cudaStream_t stream) {
  if (BytesOf(from) == 0) return;
  Check(cudaMemcpyAsync(to.data, from.data, BytesOf(from), kind, stream), "cudaMemcpyAsync");
}

}  // namespace

void SetHostEntry(HostEntry entry) { host_entry = entry; }

void ExecuteOnHost(Frame& frame, cudaStream_t stream) {
  Require(host_entry != nullptr, "the CPU's module has not been attached");
  int64_t bytes = 0;
  for (const auto buffers : {frame.operands(), frame.results()}) {
    for (const Buffer& buffer : buffers) bytes += RoomFor(buffer);
  }
  const std::lock_guard lock(staging_mutex);
  if (bytes > staging_bytes) {
    staging_bytes = 0;
    Check(cudaFreeHost(std::exchange(staging, nullptr)), "cudaFreeHost");
    Check(cudaHostAlloc(&staging, bytes, cudaHostAllocPortable), "cudaHostAlloc");
    staging_bytes = bytes;
  }
  char* next = static_cast<char*>(staging);
  const auto stage = [&](Buffer& buffer) {  // Returns the GPU's buffer.
    const Buffer on_gpu = buffer;
    buffer.data = std::exchange(next, next + RoomFor(buffer));
    return on_gpu;
  };
  for (Buffer& operand : frame.operands()) {
    const Buffer on_gpu = stage(operand);
    Transfer(operand, on_gpu, cudaMemcpyDeviceToHost, stream);
  }
  std::vector<Buffer> results;
  for (Buffer& result : frame.results()) results.push_back(stage(result));
  Check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  host_entry.load()(frame);
  for (size_t i = 0; i < results.size(); ++i)
    Transfer(results[i], frame.results()[i], cudaMemcpyHostToDevice, stream);
  Check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
}

}  // namespace tbe::gpu
