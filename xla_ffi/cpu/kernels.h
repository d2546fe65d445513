// The inner loops. simd/kernels.cc is compiled once for each instruction set and fills this in.
#pragma once

#include <cstdint>

#include "xla_ffi/common/fault.h"
#include "xla_ffi/common/layout.h"

namespace tbe::cpu {

inline constexpr int kCacheLine = 64;

// Some consecutive units of one feature.
struct Piece {
  const Batch* batch;
  const Feature* feature;
  const Table* table;
  int64_t begin, end;

  TBE_INLINE FaultKey BadId(int64_t position) const {
    return MakeFault(FaultKind::kId, feature->batch, position);
  }
};

// One occurrence of an id in the backward pass.
struct Entry {
  uint32_t row;
  union {
    float scale;    // What the cotangent is multiplied by;
    int32_t place;  // or, under max pooling, the id's place in its bag.
  };
  uint64_t source;  // The cotangent's first element << 16 | its batch.

  TBE_INLINE int64_t value_index() const { return static_cast<int64_t>(source >> 16); }
  TBE_INLINE int batch() const { return static_cast<uint16_t>(source); }
};

// Sums the gradient of entries [begin, end) into out[dim], in order. Entries before `horizon` may
// be read ahead.
using SumFn = void (*)(const Batch* batches, const Entry* begin, const Entry* end,
                       const Entry* horizon, int dim, float* out);

// Updates one row from grad[dim], which it may overwrite. Returns false, having written nothing,
// if the gradient is not finite.
using UpdateFn = bool (*)(const Table& table, const Training& training, const Step& step,
                          int64_t row, float* grad);

struct Kernels {
  const char* name;
  FaultKey (*lookup)(const Piece& piece);
  FaultKey (*weight_grad)(const Piece& piece, float* out);
  SumFn (*select_sum)(Format cotangent, int dim, bool any_max);
  UpdateFn (*select_update)(Format table, int optimizer);
  void (*encode)(const float* values, int dim, Format format, void* out);
  float (*squares)(const float* values, int dim);
};

// The best set that this CPU runs, or the one named by the JAX_TBE_ISA environment variable.
// Throws if that one is unknown or unsupported.
const Kernels& ActiveKernels();

template <bool kWrite = false>
TBE_INLINE void Prefetch(uintptr_t address, int64_t bytes) {
  for (uintptr_t line = address & -uintptr_t{kCacheLine}; line < address + bytes;
       line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), kWrite);
  }
}

// How many rows ahead to prefetch, to keep the memory system full without overflowing the cache.
TBE_INLINE int64_t PrefetchDistance(int64_t row_bytes) {
  return Min<int64_t>(Max<int64_t>(4096 / row_bytes, 2), 32);
}

}  // namespace tbe::cpu
