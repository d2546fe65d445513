// Ways to cover a row's columns with vectors. Only simd/kernels.cc includes this directory's
// headers, once for each instruction set, so everything in them has internal linkage.
#pragma once

#include <type_traits>

#include "xla_ffi/common/formats.h"
#include "xla_ffi/cpu/kernels.h"

namespace tbe::cpu {
namespace {

inline constexpr int kLanes = TBE_LANES, kVectorBytes = 4 * kLanes;

// How far to prefetch in an array that is read in order, but too briefly for the hardware to help.
inline constexpr int64_t kStreamAhead = 2048;

template <int N>
using Int = std::integral_constant<int, N>;

// Stores that skip the cache, and so need not read a line before overwriting it.
// clang-format off
#if defined(__SSE2__)
template <class V> constexpr bool kCanStream = sizeof(V) >= 16 && sizeof(V) <= __BIGGEST_ALIGNMENT__;
template <class V> TBE_INLINE void Stream(void* to, V x) {
  if constexpr (sizeof(V) == 16) _mm_stream_si128(static_cast<__m128i*>(to), __m128i(x));
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(x));
#endif
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(x));
#endif
}
TBE_INLINE void EndStreaming() { _mm_sfence(); }
#else
template <class V> constexpr bool kCanStream = false;
template <class V> void Stream(void* to, V x);
TBE_INLINE void EndStreaming() {}
#endif
// clang-format on

template <class V>
TBE_INLINE bool AnyBit(V x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(V) == 64) return _mm512_test_epi32_mask(__m512i(x), __m512i(x));
#endif
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) return !_mm256_testz_si256(__m256i(x), __m256i(x));
#endif
  uint64_t words[(sizeof(V) + 7) / 8] = {}, any = 0;
  Write(words, x);
  for (const uint64_t word : words) any |= word;
  return any != 0;
}

// Calls fn(start) on slices of N that cover [0, count). count is at least N, and the last slice may
// overlap the one before it.
template <int N, class Fn>
TBE_INLINE void Cover(int64_t count, Fn&& fn) {
  for (int64_t start = 0; start < count - N; start += N) fn(start);
  fn(count - N);
}

// The lanes of Cover's last slice that no other slice has.
template <int N>
TBE_INLINE Ints<N> OwnLanes(int count) {
  return BitCast<Ints<N>>(Iota<N>()) >= (-count & (N - 1));
}

// Calls fn(Int<N>) with the widest vector that fits in `dim` columns.
template <class Fn>
TBE_INLINE void WithLanes(int dim, Fn&& fn) {
  dim >= kLanes ? fn(Int<kLanes>{}) : dim >= 4 ? fn(Int<4>{}) : fn(Int<1>{});
}

// Calls fn(Int<N>, column) on disjoint slices of N columns that together cover [0, dim).
template <int kCopies = 1, class Fn>
TBE_INLINE void EachSlice(int dim, Fn&& fn) {
  int column = dim & -kLanes;
  Unrolled<kCopies>(column, kLanes,
                    [&](int64_t at) TBE_LAMBDA { fn(Int<kLanes>{}, static_cast<int>(at)); });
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
  Floats<4> fours{};
  float ones = 0.0f;
  EachSlice(dim, [&](auto lanes, int column) TBE_LAMBDA {
    if constexpr (lanes == kLanes) {
      const Floats<kLanes> sum = other + fn(lanes, column);  // Two chains hide the add's latency.
      other = wide;
      wide = sum;
    } else if constexpr (lanes == 4) {
      fours += fn(lanes, column);
    } else {
      ones += fn(lanes, column);
    }
  });
  if (dim % kLanes == 0) return SumLanes(wide + other);
  ones += SumLanes(fours);
  return dim < kLanes ? ones : SumLanes(wide + other) + ones;
}

template <int N, int K, int... kLarger, class Fn>
TBE_INLINE auto WithVectors(int vectors, Fn&& fn) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (vectors > K) return WithVectors<N, kLarger...>(vectors, fn);
  }
  return fn(Int<N>{}, Int<K>{});
}

// Returns fn(Int<N>, Int<K>) for blocks of K vectors of N lanes that cover `dim` columns in the
// fewest passes. dim is at least N, and more than (K - 1) * N.
// Quantized rows are at least 4 wide, and leave more registers free for decoding: only AVX-512 has
// enough beside 16 sums.
template <bool kQuantized, class Fn>
TBE_INLINE auto WithBlock(int dim, Fn&& fn) {
  if constexpr (!kQuantized) {
    if (dim < 4) return WithVectors<1, 1, 2, 3>(dim, fn);
  }
  if constexpr (kLanes == 8) {
    if (dim < kLanes) return WithVectors<4, 1, 2>((dim + 3) / 4, fn);
  } else if constexpr (kLanes == 16) {
    if (dim < kLanes) return WithVectors<4, 1, 2, 3, 4>((dim + 3) / 4, fn);
  }
  const int vectors = (dim + kLanes - 1) / kLanes;
  constexpr int kMost = kQuantized && kLanes < 16 ? 8 : 16;
  const int most = vectors % 16 == 0 ? kMost : kQuantized ? 8 : 13;
  const int passes = (vectors + most - 1) / most, each = (vectors + passes - 1) / passes;
  if constexpr (kQuantized) {
    return WithVectors<kLanes, 1, 2, 3, 4, 5, 6, 7, 8, kMost>(each, fn);
  } else {
    return WithVectors<kLanes, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 16>(each, fn);
  }
}

}  // namespace
}  // namespace tbe::cpu
