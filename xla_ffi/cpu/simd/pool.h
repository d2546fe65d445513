// Kernels that gather rows and reduce them.
#pragma once

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"
#include "xla_ffi/cpu/simd/rows.h"

namespace tbe::cpu {
namespace {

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
  const bool stream =
      out.bypass_cache &&
      (reinterpret_cast<uintptr_t>(out.data) | (out.stride | strip.dim) * out_bytes) % kCacheLine ==
          0;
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
        PrefetchFixed<ColumnByte<Codec>(N * K)>(ahead[i] + skip);
        if constexpr (Quantized<Codec>)
          __builtin_prefetch(ahead[i] + header + 4 * Codec::kHeaderWords - 1);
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

template <class Codec, class Cotangent>
void DotRows(const Strip strip, Values cotangent, float* out) {
  const int64_t row_bytes = strip.dim * sizeof(typename Codec::Stored);
  const char* const* const ahead = strip.rows + PrefetchDistance(row_bytes);
  for (int64_t unit = 0; unit < strip.units; ++unit) {
    const int64_t index = unit * cotangent.stride;
    for (int64_t i = strip.bounds[unit]; i < strip.bounds[unit + 1]; ++i) {
      Prefetch(ahead[i], row_bytes);
      out[i] = strip.scales[unit] * SumSlices(strip.dim, [&](auto n, int column) TBE_LAMBDA {
                 return Load<Codec, n>(strip.rows[i], column) *
                        Load<Cotangent, n>(cotangent.data, index + column);
               });
    }
  }
}

void Dot(const Strip& strip, Format rows, Values cotangent, float* out) {
  VisitFormat(rows, [&]<class Codec>(Codec) {
    VisitFormat(cotangent.format, [&]<class Cotangent>(Cotangent) {
      DotRows<Codec, Cotangent>(strip, cotangent, out);
    });
  });
}

void SumWinners(const Batch* batches, const Entry* begin, const Entry* end, int dim, float* out) {
  memset(out, 0, dim * sizeof(float));
  VisitFormat(batches[0].format, [&]<class Codec>(Codec) {
    for (const Entry* at = begin; at < end; ++at) {
      const Entry entry = *at;
      const char* const cotangent = batches[entry.batch()].values;
      const int32_t* const winners = batches[entry.batch()].winners;
      const int64_t index = entry.value_index();
      EachSlice(dim, [&](auto n, int column) TBE_LAMBDA {
        Floats<n> x = Load<Codec, n>(cotangent, index + column);
        if (winners) {
          x = Read<Ints<n>>(winners + index + column) == entry.place ? x : Floats<n>{};
        } else {
          x *= entry.scale;
        }
        Write(out + column, Read<Floats<n>>(out + column) + x);
      });
    }
  });
}

}  // namespace
}  // namespace tbe::cpu
