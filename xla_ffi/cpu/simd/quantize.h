// The kernel that turns float rows into quantized ones.
#pragma once

#include <utility>

#include "xla_ffi/common/quantized.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"
#include "xla_ffi/cpu/simd/move.h"

namespace tbe::cpu {
namespace {

// Joins neighbours among `count` codes of kBits, lowest bits first, until they fill their uint16_t.
template <int kBits>
TBE_INLINE void Pack(const uint16_t* codes, int64_t count, uint16_t* out) {
  for (int64_t i = 0; 2 * i < count; i += kLanes) {
    const auto both = Read<Words<kLanes>>(codes + 2 * i);
    Write(out + i, Narrow<kLanes>((both | both >> (16 - kBits)) & ((1u << 2 * kBits) - 1)));
  }
  if constexpr (kBits < 8) Pack<2 * kBits>(out, count / 2, out);
}

// Every other lane of `a` and then of `b`, from lane kFirst.
template <int kFirst, class V, int... kHalf>
TBE_INLINE V Alternate(V a, V b, std::integer_sequence<int, kHalf...>) {
  return V{a[2 * kHalf + kFirst]..., b[2 * kHalf + kFirst]...};
}

// Folds each of N vectors with fn(a, b), into a lane of the result.
template <int N, int kCount = N, class Fn>
TBE_INLINE Floats<N> FoldEach(const Floats<N>* vectors, Fn fn) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Floats<N> a = FoldEach<N, kCount / 2>(vectors, fn);
    const Floats<N> b = FoldEach<N, kCount / 2>(vectors + kCount / 2, fn);
    constexpr auto kHalf = std::make_integer_sequence<int, N / 2>{};
    return fn(Alternate<0>(a, b, kHalf), Alternate<1>(a, b, kHalf));
  }
}

// Takes up to N rows at a time, and fits them together, one in each lane.
template <class Source, class Codec, int N>
int64_t EncodeRows(const Table from, const Table to, bool half_scales, const Encoding room) {
  using F = Floats<N>;
  const int64_t dim = from.dim, code_bytes = 4 * CodeWords<Codec>(from.dim);
  const int64_t stride = code_bytes * 8 / Codec::kBits, step = Min<int64_t>(N, room.rows);
  const int64_t lead = Max<int64_t>(step * from.row_bytes, 4096);
  F lows[N] = {}, highs[N] = {};
  int64_t refused = -1;
  for (int64_t first = 0; first < from.rows; first += step) {
    const int64_t rows = Min(step, from.rows - first);
    // Each of the two passes asks for half of a later block, which keeps the memory busy.
    const char* ahead = from.Row(first) + lead;
    const auto each = [&](int64_t r, auto fn) TBE_LAMBDA {
      const char* const row = from.Row(first + r);
      Cover<N>(dim, [&](int64_t column) TBE_LAMBDA {
        __builtin_prefetch(ahead + column * (sizeof(typename Source::Stored) / 2));
        fn(column, Load<Source, N>(row, column));
      });
      ahead += from.row_bytes / 2;
    };
    for (int64_t r = 0; r < rows; ++r) {
      F low = Splat<F>(INFINITY), high = -low, zero{};
      each(r, [&](int64_t, F x) TBE_LAMBDA {
        low = Min(low, x);
        high = Max(high, x);
        zero += x * 0.0f;  // Unless x is NaN or infinite.
      });
      lows[r] = zero == 0.0f ? low : Splat<F>(-INFINITY);  // No format holds that.
      highs[r] = zero == 0.0f ? high : F{};
    }
    const Fits<N> fits = Codec::template Fit<N>(
        FoldEach<N>(lows, [](F a, F b) TBE_LAMBDA { return Min(a, b); }),
        FoldEach<N>(highs, [](F a, F b) TBE_LAMBDA { return Max(a, b); }), half_scales);
    const auto lane = []<class T>(const auto& vector, int64_t r, T) TBE_LAMBDA {
      return Read<T>(reinterpret_cast<const char*>(&vector) + r * sizeof(T));
    };
    for (int64_t r = 0; r < rows; ++r) {
      const float offset = lane(fits.offset, r, 0.0f), factor = lane(fits.factor, r, 0.0f);
      uint16_t* const codes = room.codes + r * stride;
      each(r, [&](int64_t column, F x) TBE_LAMBDA {
        Write(codes + column, Narrow<N>(Codec::template Code<N>((x - offset) * factor)));
      });
    }
    Pack<Codec::kBits>(room.codes, rows * stride, room.packed);
    for (int64_t r = 0; r < rows; ++r) {
      Header header{{lane(fits.header.words[0], r, 0u), lane(fits.header.words[1], r, 0u)}};
      if (!Seal<Codec>(header, true) && refused < 0) refused = first + r;
      char* const out = to.Row(first + r);
      Copy(out, reinterpret_cast<char*>(room.packed) + r * code_bytes, code_bytes);
      memcpy(out + code_bytes, &header, 4 * Codec::kHeaderWords);
    }
  }
  return refused;
}

int64_t Encode(const Table& from, const Table& to, bool half_scales, const Encoding& room) {
  return VisitFormat(from.format, [&]<class Source>(Source) {
    return VisitQuantized(to.format, [&]<class Codec>(Codec) {
      const auto kernel = from.dim >= kLanes ? EncodeRows<Source, Codec, kLanes>
                          : from.dim >= 4    ? EncodeRows<Source, Codec, 4>
                                             : EncodeRows<Source, Codec, 1>;
      return kernel(from, to, half_scales, room);
    });
  });
}

}  // namespace
}  // namespace tbe::cpu
