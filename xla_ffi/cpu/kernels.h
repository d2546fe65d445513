// The inner loops. simd/kernels.cc is compiled once for each instruction set and fills this in.
#pragma once

#include <cstdint>
#include <utility>

#include "xla_ffi/common/fault.h"
#include "xla_ffi/common/layout.h"

namespace tbe::cpu {

inline constexpr int kCacheLine = 64;

// A job that moves more than this pushes its own output out of a typical last-level cache.
inline constexpr int64_t kCacheBytes = 32 << 20;

// Rows past a strip's last, which its kernels may prefetch.
inline constexpr int kLookAhead = 128;

// Rows to pool, already checked: table rows going forward, cotangent rows going backward.
// Unit u pools rows [bounds[u], bounds[u + 1]).
struct Strip {
  const char* const* rows{};
  const float* weights{};   // One a row.
  const int32_t* places{};  // One a row: its place among the ids, counting padding. May be null.
  const int32_t* starts{};  // One a unit: the place of its first id.
  const int32_t* bounds{};
  const float* scales{};  // One a unit; NaN for a unit with a bad id.
  int64_t units;
  int dim;
  bool singles = false;  // Each unit is known to have one row, and a scale of 1.

  // In its unit.
  TBE_INLINE int32_t Place(int64_t unit, int64_t row) const {
    return (places ? places[row] : static_cast<int32_t>(row)) - starts[unit];
  }
};

// Where each unit's row goes, or where its cotangent is.
struct Values {
  char* data;
  int64_t stride;  // In elements.
  Format format;
  bool bypass_cache = false;  // A hint: nothing will read these rows while they could be cached.
};

// Where an id's gradient comes from. The ids of a bag share one, unless weights or max pooling tell
// them apart.
struct Source {
  const char* cotangent;
  union {
    float scale;    // What the cotangent is multiplied by;
    int32_t place;  // or, under max pooling, the id's place in its bag.
  };
  int32_t batch;
};

// One occurrence of an id in the backward pass.
struct alignas(8) Entry {
  uint32_t row, source;
};

// Where each source of a table's entries is.
struct Sources {
  // Null for the usual table, where source s is the unscaled cotangent at first + s * stride.
  const Source* listed;
  const char* first;
  int64_t stride;
};

// The entries that stand for a strip's rows when some batch is max-pooled.
struct Contest {
  const Batch* batches;
  const Source* sources;
  const Entry* entries;
  int64_t count;
};

// The gradients of some of a table's rows.
struct RowGradients {
  const uint32_t* rows;  // With kLookAhead more, to prefetch.
  int64_t count;
  float* values;      // [count, dim]; the receiver may overwrite them.
  bool first = true;  // No earlier call has prefetched these rows.
};

// Distinct rows of a table. Row i is named by bounds[i + 1] - bounds[i] of a step's ids.
struct RowUses {
  const uint32_t* rows;
  const int32_t* bounds;
  int64_t count;
};

// Room for quantizing `rows` rows at once. Each array holds a uint16_t for each of their columns,
// padding included, and kCacheLine more. `codes` starts as zeros.
struct Encoding {
  int64_t rows;
  uint16_t *codes, *packed;
};

// Returns the first row that it left alone because its gradient was not finite, or -1.
using UpdateFn = int64_t (*)(const Table& table, const Training& training, const Step& step,
                             RowGradients gradients);
// The same for gradients that are yet to be summed: unit u of `terms` is that of rows[u].
using SumAndUpdateFn = int64_t (*)(const Table& table, const Training& training, const Step& step,
                                   const uint32_t* rows, const Strip& terms, Format format);
using PoolFn = void (*)(const Strip& strip, Values out);

struct Kernels {
  const char* name;
  // Whether no value is less than the one before it. The first exists, and is not negative.
  bool (*never_fall)(Indices values, int64_t count);
  // Whether each of `count` ids is padding, or one of `rows`.
  bool (*all_valid)(Indices ids, int64_t first, int64_t count, int64_t rows);
  // Writes the addresses of `count` ids' rows. Returns false if any id is not in the table.
  bool (*list_rows)(Indices ids, int64_t first, int64_t count, const Table& table,
                    const char** rows);
  // Writes the bounds of `units` bags. Returns whether each has one id.
  bool (*list_bounds)(Indices offsets, int64_t first, int64_t units, int32_t* bounds);
  // Writes an entry for each id of a batch's units [begin, end), whose sources count up from
  // `source`, one for each unit. Returns false if any id is not in the table: those get row `rows`.
  bool (*list_entries)(const Batch& batch, int64_t begin, int64_t end, int64_t rows,
                       uint32_t source, Entry* entries);
  // Writes each distinct row of some sorted entries, and the place of its first. Returns how many.
  int64_t (*list_runs)(const Entry* entries, int64_t count, uint32_t* rows, int32_t* bounds);
  // Writes each entry's cotangent and, if the sources are listed, its scale.
  void (*list_terms)(const Entry* entries, int64_t count, Sources sources, const char** terms,
                     float* weights);
  // For the three that pool, a quantized dim must be at least 4, and fill its last byte.
  // Writes each unit's weighted and scaled sum.
  PoolFn (*select_pool)(Format rows, int dim);
  // The same, to the bit, for a strip of singles.
  PoolFn (*select_singles)(Format rows, int dim, Format out);
  // Writes each unit's maximum and, unless `winners` is null, their places, laid out like `out`.
  void (*pool_max)(const Strip& strip, Format rows, Values out, int32_t* winners);
  // Writes each row's dot product with its unit's cotangent, times the unit's scale.
  void (*dot)(const Strip& strip, Format rows, Values cotangent, float* out);
  // Writes each unit's sum to out[units, dim]. Entries of max-pooled batches count only in the
  // columns that they won.
  void (*sum_winners)(const Contest& contest, const Strip& strip, float* out);
  UpdateFn (*select_update)(Format table, int optimizer);
  // Null if the rows are too wide.
  SumAndUpdateFn (*select_sum_and_update)(const Table& table, Format terms, int optimizer);
  void (*store_rows)(const Table& table, RowGradients gradients);
  // Fills a float table from rows that are `stride` floats apart.
  void (*convert_rows)(const float* rows, int64_t stride, const Table& table);
  double (*squares)(RowGradients gradients, int dim);
  // Quantizes `from`. Returns the first row that the format cannot hold, or -1.
  int64_t (*encode)(const Table& from, const Table& to, bool half_scales, const Encoding& room);
  // Checks the output's bags [begin, end) of a move whose segments are valid.
  FaultKey (*check_bags)(const Move& move, int64_t begin, int64_t end);
  // Writes the output's rows [begin, end) of a move that passed every check.
  void (*copy_rows)(const Move& move, int64_t begin, int64_t end);
  // Writes the whole output of one that did not.
  void (*spoil)(const Move& move);
  // Checks and copies input units [begin, end) of ads that have a valid ruler and are not
  // broadcast. Returns false, having written only inside the output, if a bag is bad.
  bool (*move_ads)(const Move& move, int64_t begin, int64_t end);
};

// The best set that this CPU runs, or the one named by the JAX_TBE_ISA environment variable.
// Throws if that one is unknown or unsupported.
const Kernels& ActiveKernels();

// Returns fn(the array, as a pointer of its own type).
template <class Fn>
TBE_INLINE auto VisitIndices(Indices indices, Fn&& fn) {
  return indices.wide ? fn(static_cast<const int64_t*>(indices.data))
                      : fn(static_cast<const int32_t*>(indices.data));
}

// Calls fn(0), fn(step), ... below `end`, from kCopies places in the code. One instruction that
// walks along a row teaches the CPU a stride, and it then fetches lines past the row's end, which
// wastes up to a third of the memory's bandwidth.
template <int kCopies, class Fn>
TBE_INLINE void Unrolled(int64_t end, int64_t step, Fn&& fn) {
  int64_t at = 0;
  const auto next = [&](int) TBE_LAMBDA { return at < end && (fn(at), at += step, true); };
  [&]<int... k>(std::integer_sequence<int, k...>) TBE_LAMBDA {
    while ((next(k) && ...)) {
    }
  }(std::make_integer_sequence<int, kCopies>{});
}

template <bool kWrite = false>
TBE_INLINE void Prefetch(const void* data, int64_t bytes) {
  const char* const first = static_cast<const char*>(data);
  Unrolled<8>(bytes, kCacheLine,
              [&](int64_t at) TBE_LAMBDA { __builtin_prefetch(first + at, kWrite); });
  __builtin_prefetch(first + bytes - 1, kWrite);  // For a row that does not start on a line.
  asm volatile("");  // GCC drops calls to a function that only prefetches.
}

template <int kBytes>
TBE_INLINE void PrefetchFixed(const char* data) {
#pragma GCC unroll 16
  for (int at = 0; at < kBytes; at += kCacheLine) __builtin_prefetch(data + at);
  if constexpr (kBytes > 4) __builtin_prefetch(data + kBytes - 1);
}

// How many rows ahead to prefetch, to keep the memory system full without overflowing the cache.
// Count a row's bytes twice if it is also written.
TBE_INLINE int64_t PrefetchDistance(int64_t row_bytes) {
  return Min<int64_t>(Max<int64_t>(16384 / row_bytes, 2), kLookAhead);
}

}  // namespace tbe::cpu
