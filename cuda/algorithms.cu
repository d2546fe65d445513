#include <cub/cub.cuh>

#include "cuda/algorithms.h"

namespace tbe::gpu {
namespace {

// A CUB call is made twice: once to learn its scratch size, and once to run.
template <class Call>
void RunCub(const Device& device, const char* name, Call&& call) {
  size_t bytes = 0;
  Check(call(nullptr, bytes), name);
  Check(call(device.Allocate<char>(bytes), bytes), name);
}

}  // namespace

template <class Key>
Pairs<Key> SortPairs(const Device& device, Pairs<Key> pairs, int32_t count, int bits) {
  cub::DoubleBuffer<Key> keys(pairs.keys, device.Allocate<Key>(count));
  cub::DoubleBuffer<uint32_t> values(pairs.values, device.Allocate<uint32_t>(count));
  RunCub(device, "sorting ids", [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, count, 0, bits,
                                           device.stream());
  });
  return {keys.Current(), values.Current()};
}

template Pairs<uint32_t> SortPairs(const Device&, Pairs<uint32_t>, int32_t, int);
template Pairs<uint64_t> SortPairs(const Device&, Pairs<uint64_t>, int32_t, int);

void ExclusiveSum(const Device& device, int32_t* values, int32_t count) {
  RunCub(device, "a prefix sum", [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, values, values, count, device.stream());
  });
}

void Sum(const Device& device, const float* values, int32_t count, float* out) {
  RunCub(device, "a sum", [&](void* scratch, size_t& bytes) {
    return cub::DeviceReduce::Sum(scratch, bytes, values, out, count, device.stream());
  });
}

}  // namespace tbe::gpu
