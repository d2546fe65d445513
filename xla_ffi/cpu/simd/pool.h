// Kernels that gather rows and reduce them.
#pragma once

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"
#include "xla_ffi/cpu/simd/rows.h"

namespace tbe::cpu {
namespace {

// Only whole cache lines are worth streaming.
TBE_INLINE bool Streams(const Values& out, int dim) {
  const int64_t sizes = (out.stride | dim) * ElementBytes(out.format);
  return out.bypass_cache && (reinterpret_cast<uintptr_t>(out.data) | sizes) % kCacheLine == 0;
}

// Sums stay in K registers of N lanes while a unit's rows are added. Wider rows take several
// passes. Where the columns do not fill the blocks, the last vector or the last block overlaps the
// one before it and computes the same values again, so there is no slow tail.
template <class Codec, int N, int K>
void Pool(const Strip& shared, Values out) {
  const Strip strip = shared;
  const int64_t header = HeaderOffset<Codec>(strip.dim);
  const int64_t last_block = Max(strip.dim - N * K, 0), last_vector = Min(strip.dim, N * K) - N;
  const char* const* const ahead = strip.rows + PrefetchDistance(RowBytes<Codec>(strip.dim));
  const int64_t out_bytes = ElementBytes(out.format);
  const bool stream = Streams(out, strip.dim);
  for (int64_t unit = 0; unit < strip.units; ++unit, out.data += out.stride * out_bytes) {
    const int64_t begin = strip.bounds[unit], end = strip.bounds[unit + 1];
    for (int64_t column = 0; column < strip.dim; column += N * K) {
      const int64_t start = Min(column, last_block);
      Floats<N> sums[K];
      const auto each = [&](auto fn) TBE_LAMBDA {
#pragma GCC unroll 16
        for (int k = 0; k < K; ++k) fn(sums[k], k < K - 1 ? k * N : last_vector);
      };
      each([](Floats<N>& sum, int64_t) TBE_LAMBDA { sum = Floats<N>{}; });
      const int64_t skip = ColumnByte<Codec>(start);
      float bias = 0.0f;  // The same for every column, so it is added once at the end.
      for (int64_t i = begin; i < end; ++i) {
        if constexpr (Quantized<Codec>) {
          constexpr int kLast = ColumnByte<Codec>(N * K) + 4;
#pragma GCC unroll 8
          for (int at = 0; at <= kLast; at += kCacheLine) __builtin_prefetch(ahead[i] + skip + at);
          __builtin_prefetch(ahead[i] + header + 4 * Codec::kHeaderWords - 1);
        } else {
          PrefetchFixed<ColumnByte<Codec>(N * K)>(ahead[i] + skip);
        }
        const Affine affine = OpenRow<Codec>(strip.rows[i], header);
        const char* const row = strip.rows[i] + skip;
        const float weight = strip.weights[i] * affine.scale;
        if constexpr (Quantized<Codec>) bias += strip.weights[i] * affine.bias;
        each([&](Floats<N>& sum, int64_t at) TBE_LAMBDA {
          sum += weight * LoadUnscaled<Codec, N>(row + ColumnByte<Codec>(at));
        });
      }
      if constexpr (Quantized<Codec>)
        each([&](Floats<N>& sum, int64_t) TBE_LAMBDA { sum += bias; });
      const float scale = strip.scales[unit];
      char* const block = out.data + start * out_bytes;
      VisitFormat(out.format, [&]<class Out>(Out) TBE_LAMBDA {
        using Stored = typename Out::Stored;
        if constexpr (N == kLanes && kCanStream<Vector<Stored, N>>) {
          if (stream) {
            return each([&](Floats<N>& sum, int64_t at) TBE_LAMBDA {
              Stream(block + at * sizeof(Stored), Out::template Encode<N>(sum * scale));
            });
          }
        }
        each([&](Floats<N>& sum, int64_t at) TBE_LAMBDA { Store<Out, N>(block, at, sum * scale); });
      });
    }
  }
  if (stream) EndStreaming();
}

PoolFn SelectPool(Format rows, int dim) {
  return VisitRowFormat(rows, [&]<class Codec>(Codec) {
    return WithBlock<Quantized<Codec>>(dim,
                                       [](auto n, auto k) -> PoolFn { return Pool<Codec, n, k>; });
  });
}

// With one narrow row a unit there are no sums to keep, and Pool's work for each unit would be most
// of it.
template <class Codec, class Out, int N>
void Singles(const Strip& shared, Values out) {
  using Stored = typename Out::Stored;
  const Strip strip = shared;
  const int64_t header = HeaderOffset<Codec>(strip.dim), row_bytes = RowBytes<Codec>(strip.dim);
  const int64_t out_stride = out.stride * sizeof(Stored);
  const char* const* const ahead = strip.rows + PrefetchDistance(row_bytes);
  const auto run = [&](auto put) TBE_LAMBDA {
    char* to = out.data;
    for (int64_t i = 0; i < strip.units; ++i, to += out_stride) {
      const char *const row = strip.rows[i], *const later = ahead[i];
      __builtin_prefetch(later + row_bytes - 1);
      const Affine affine = OpenRow<Codec>(row, header);
      const float weight = strip.weights[i] * affine.scale;
      const float bias = 0.0f + strip.weights[i] * affine.bias;
      Cover<N>(strip.dim, [&](int64_t column) TBE_LAMBDA {
        const int64_t skip = ColumnByte<Codec>(column);
        __builtin_prefetch(later + skip);
        Floats<N> x = Floats<N>{} + weight * LoadUnscaled<Codec, N>(row + skip);
        if constexpr (Quantized<Codec>) x += bias;
        put(to + column * sizeof(Stored), Out::template Encode<N>(x));
      });
    }
  };
  if constexpr (N == kLanes && kCanStream<Vector<Stored, N>>) {
    if (Streams(out, strip.dim)) {
      run([](char* to, auto x) TBE_LAMBDA { Stream(to, x); });
      return EndStreaming();
    }
  }
  constexpr int64_t kUnitsAhead = 16;
  run([&](char* to, auto x) TBE_LAMBDA {
    __builtin_prefetch(to + kUnitsAhead * out_stride, 1);
    Write(to, x);
  });
}

PoolFn SelectSingles(Format rows, int dim, Format out) {
  if (dim < kLanes || dim >= 128) return SelectPool(rows, dim);
  return VisitRowFormat(rows, [&]<class Codec>(Codec) {
    return VisitFormat(out, []<class Out>(Out) -> PoolFn { return Singles<Codec, Out, kLanes>; });
  });
}

template <class Codec, int N, int K>
void Maximum(const Strip strip, Values out, int32_t* winners) {
  const char* const* const ahead = strip.rows + PrefetchDistance(RowBytes<Codec>(strip.dim));
  for (int64_t unit = 0; unit < strip.units; ++unit) {
    const int64_t begin = strip.bounds[unit], end = strip.bounds[unit + 1];
    for (int column = 0; column < strip.dim; column += N * K) {
      Floats<N> best[K];
      Ints<N> places[K];
      const auto each = [&](auto fn) TBE_LAMBDA {
#pragma GCC unroll 4
        for (int k = 0; k < K; ++k) fn(best[k], places[k], Min(column + k * N, strip.dim - N));
      };
      each([&](Floats<N>& top, Ints<N>& place, int at) TBE_LAMBDA {
        top = begin < end ? LoadScaled<Codec, N>(strip.rows[begin], strip.dim, at) : Floats<N>{};
        place = Splat<Ints<N>>(begin < end ? strip.Place(unit, begin) : -1);
      });
      for (int64_t i = begin; i < end; ++i) {
        PrefetchFixed<ColumnByte<Codec>(N * K)>(ahead[i] + ColumnByte<Codec>(column));
        const auto here = Splat<Ints<N>>(strip.Place(unit, i));
        each([&](Floats<N>& top, Ints<N>& place, int at) TBE_LAMBDA {
          const Floats<N> x = LoadScaled<Codec, N>(strip.rows[i], strip.dim, at);
          const auto wins = Beats(x, top);
          top = wins ? x : top;
          place = wins ? here : place;
        });
      }
      const int64_t index = unit * out.stride;
      each([&](Floats<N>& top, Ints<N>& place, int at) TBE_LAMBDA {
        VisitFormat(out.format, [&]<class Out>(Out) TBE_LAMBDA {
          Store<Out, N>(out.data, index + at, top * strip.scales[unit]);
        });
        if (winners) Write(winners + index + at, place);
      });
    }
  }
}

void PoolMax(const Strip& strip, Format rows, Values out, int32_t* winners) {
  VisitRowFormat(rows, [&]<class Codec>(Codec) {
    if (strip.dim > 2 * kLanes) return Maximum<Codec, kLanes, 4>(strip, out, winners);
    if (strip.dim >= 4) return Maximum<Codec, 4, 2>(strip, out, winners);
    if constexpr (!Quantized<Codec>) Maximum<Codec, 1, 1>(strip, out, winners);
  });
}

template <class Codec, class Cotangent, int N>
void DotRows(const Strip strip, Values cotangent, float* out) {
  const int64_t row_bytes = strip.dim * sizeof(typename Codec::Stored), last = strip.dim - N;
  const char* const* const ahead = strip.rows + PrefetchDistance(row_bytes);
  const Ints<N> own = OwnLanes<N>(strip.dim);
  for (int64_t unit = 0; unit < strip.units; ++unit) {
    const int64_t index = unit * cotangent.stride, end = strip.bounds[unit + 1];
    for (int64_t i = strip.bounds[unit]; i < end; ++i) {
      const char *const row = strip.rows[i], *const later = ahead[i];
      const auto product = [&](int64_t column) TBE_LAMBDA {
        __builtin_prefetch(later + ColumnByte<Codec>(column));
        return Load<Codec, N>(row, column) * Load<Cotangent, N>(cotangent.data, index + column);
      };
      __builtin_prefetch(later + row_bytes - 1);
      Floats<N> sum = own ? product(last) : Floats<N>{};
      Unrolled<8>(last, N, [&](int64_t column) TBE_LAMBDA { sum += product(column); });
      out[i] = strip.scales[unit] * SumLanes(sum);
    }
  }
}

void Dot(const Strip& strip, Format rows, Values cotangent, float* out) {
  VisitFormat(rows, [&]<class Codec>(Codec) {
    VisitFormat(cotangent.format, [&]<class Cotangent>(Cotangent) {
      WithLanes(strip.dim, [&](auto n) { DotRows<Codec, Cotangent, n>(strip, cotangent, out); });
    });
  });
}

template <class Codec, int N, int K>
void SumWinnersOf(const Contest contest, const Strip strip, float* out) {
  constexpr int64_t kBytes = sizeof(typename Codec::Stored), kEntriesAhead = 16;
  const auto source_of = [&](int64_t i) TBE_LAMBDA {
    return contest.sources + contest.entries[Min(i, contest.count - 1)].source;
  };
  const auto winners_of = [&](const Source& source) TBE_LAMBDA {
    const Batch& batch = contest.batches[source.batch];
    return batch.winners ? batch.winners + (source.cotangent - batch.values) / kBytes : nullptr;
  };
  for (int64_t unit = 0; unit < strip.units; ++unit, out += strip.dim) {
    for (int column = 0; column < strip.dim; column += N * K) {
      Floats<N> sums[K] = {};
      const auto each = [&](auto fn) TBE_LAMBDA {
#pragma GCC unroll 4
        for (int k = 0; k < K; ++k) fn(sums[k], Min(column + k * N, strip.dim - N));
      };
      for (int64_t i = strip.bounds[unit], end = strip.bounds[unit + 1]; i < end; ++i) {
        __builtin_prefetch(source_of(i + 2 * kEntriesAhead));
        const Source& later = *source_of(i + kEntriesAhead);
        PrefetchFixed<N * K * kBytes>(later.cotangent + column * kBytes);
        if (const int32_t* winners = winners_of(later))
          PrefetchFixed<N * K * sizeof(int32_t)>(reinterpret_cast<const char*>(winners + column));
        const Source source = *source_of(i);
        const int32_t* const winners = winners_of(source);
        each([&](Floats<N>& sum, int first) TBE_LAMBDA {
          const Floats<N> x = Load<Codec, N>(source.cotangent, first);
          if (winners) {
            sum += Read<Ints<N>>(winners + first) == source.place ? x : Floats<N>{};
          } else {
            sum += source.scale * x;
          }
        });
      }
      each([&](Floats<N>& sum, int first) TBE_LAMBDA { Write(out + first, sum); });
    }
  }
}

void SumWinners(const Contest& contest, const Strip& strip, float* out) {
  VisitFormat(contest.batches[0].format, [&]<class Codec>(Codec) {
    WithLanes(strip.dim, [&](auto n) { SumWinnersOf<Codec, n, 4>(contest, strip, out); });
  });
}

}  // namespace
}  // namespace tbe::cpu
