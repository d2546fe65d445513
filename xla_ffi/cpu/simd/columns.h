// Ways to cover a row's columns with vectors. Only simd/kernels.cc includes this directory's
// headers, once for each instruction set, so everything in them has internal linkage.
#pragma once

#include <type_traits>

#include "xla_ffi/common/formats.h"

namespace tbe::cpu {
namespace {

inline constexpr int kLanes = TBE_LANES;

template <int N>
using Int = std::integral_constant<int, N>;

// Calls fn(Int<N>, column) on disjoint slices of N columns that together cover [0, dim).
template <class Fn>
TBE_INLINE void EachSlice(int dim, Fn&& fn) {
  int column = 0;
  for (; column + kLanes <= dim; column += kLanes) fn(Int<kLanes>{}, column);
  if constexpr (kLanes > 4) {
    for (; column + 4 <= dim; column += 4) fn(Int<4>{}, column);
  }
  if (column == dim) return;
  for (int left = 3; left > 0 && column < dim; --left) fn(Int<1>{}, column++);
}

// The sum of every lane that fn returns.
template <class Fn>
TBE_INLINE float SumSlices(int dim, Fn&& fn) {
  Floats<kLanes> wide{}, other{};
  float narrow = 0.0f;
  EachSlice(dim, [&](auto lanes, int column) TBE_LAMBDA {
    if constexpr (lanes == kLanes) {
      const Floats<kLanes> sum = other + fn(lanes, column);  // Two chains hide the add's latency.
      other = wide;
      wide = sum;
    } else {
      narrow += SumLanes(fn(lanes, column));
    }
  });
  return SumLanes(wide + other) + narrow;
}

// K vectors of N lanes that stay in registers while rows are added to them. A row is covered by
// one or more blocks. Where they do not fit exactly, the last vector or the last block overlaps
// the one before it and computes the same values again, so there is no slow tail.
template <int N, int K>
class Block {
 public:
  static constexpr int kWidth = N * K;

  // The block for the columns from `column` on.
  TBE_INLINE Block(int dim, int column)
      : start_(Min(column, Max(dim - kWidth, 0))), last_(Min(kWidth, dim) - N) {}

  TBE_INLINE int start() const { return start_; }

  // Calls fn(sum, column) for each vector.
  template <class Fn>
  TBE_INLINE void Each(Fn&& fn) {
#pragma GCC unroll 16
    for (int k = 0; k < K; ++k) fn(sums_[k], start_ + (k < K - 1 ? k * N : last_));
  }

  template <class Codec>
  TBE_INLINE void Add(const void* row, float scale) {
    Each([&](Floats<N>& sum, int64_t column)
             TBE_LAMBDA { sum += scale * Load<Codec, N>(row, column); });
  }

  TBE_INLINE void Store(void* row, Format format, float scale) {
    VisitFormat(format, [&]<class Codec>(Codec) TBE_LAMBDA {
      Each([&](Floats<N>& sum, int64_t column)
               TBE_LAMBDA { tbe::Store<Codec, N>(row, column, sum * scale); });
    });
  }

 private:
  const int64_t start_, last_;
  Floats<N> sums_[K] = {};
};

template <int N, int K, class Fn>
TBE_INLINE auto WithVectors(int vectors, Fn&& fn) {
  if constexpr (K > 1) {
    if (vectors < K) return WithVectors<N, K - 1>(vectors, fn);
  }
  return fn(Int<N>{}, Int<K>{});
}

// Returns fn(Int<N>, Int<K>) for the Block that covers `dim` columns in the fewest passes.
template <class Fn>
TBE_INLINE auto WithBlock(int dim, Fn&& fn) {
  constexpr int kMostVectors = 8;
  if (dim < 4) return WithVectors<1, 3>(dim, fn);
  if constexpr (kLanes > 4) {
    if (dim < kLanes) return WithVectors<4, kLanes / 4>((dim + 3) / 4, fn);
  }
  const int vectors = (dim + kLanes - 1) / kLanes;
  const int passes = (vectors + kMostVectors - 1) / kMostVectors;
  return WithVectors<kLanes, kMostVectors>((vectors + passes - 1) / passes, fn);
}

}  // namespace
}  // namespace tbe::cpu
