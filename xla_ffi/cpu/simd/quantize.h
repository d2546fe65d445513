// The kernel that turns float rows into quantized ones.
#pragma once

#include "xla_ffi/common/quantized.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"

namespace tbe::cpu {
namespace {

// All rows are fitted before any is encoded, so that their slow divisions overlap.
template <class Source, class Codec, int N>
int64_t EncodeRows(const Table from, bool half_scales, Fitted* fits, uint16_t* codes) {
  const int dim = from.dim, stride = CodeWords<Codec>(dim) * (32 / Codec::kBits);
  const auto each = [&](int64_t r, auto fn) TBE_LAMBDA {  // The last vector may overlap.
    for (int column = 0; column < dim - N; column += N)
      fn(column, Load<Source, N>(from.Row(r), column));
    fn(dim - N, Load<Source, N>(from.Row(r), dim - N));
  };
  int64_t refused = -1;
  for (int64_t r = 0; r < from.rows; ++r) {
    Floats<N> low = Load<Source, N>(from.Row(r), 0), high = low;
    Words<N> spoilt{};
    each(r, [&](int, Floats<N> x) TBE_LAMBDA {
      low = Min(low, x);
      high = Max(high, x);
      spoilt |= BitCast<Words<N>>(x - x);  // Zero unless x is NaN or infinite.
    });
    const bool held =
        FitRow<Codec>(FoldLanes(low, [](auto a, auto b) TBE_LAMBDA { return Min(a, b); }),
                      FoldLanes(high, [](auto a, auto b) TBE_LAMBDA { return Max(a, b); }),
                      SumLanes(BitCast<Floats<N>>(spoilt)) == 0.0f, half_scales, fits[r]);
    if (!held && refused < 0) refused = r;
  }
  for (int64_t r = 0; r < from.rows; ++r, codes += stride) {
    // Meanwhile the next block arrives.
    Prefetch(from.Row(r + from.rows), Min<int64_t>(from.row_bytes, 8192));
    const float offset = fits[r].offset, factor = fits[r].factor;
    each(r, [&](int column, Floats<N> x) TBE_LAMBDA {
      Write(codes + column, Narrow<N>(Codec::template Code<N>((x - offset) * factor)));
    });
  }
  return refused;
}

int64_t Encode(const Table& from, Format format, bool half_scales, Fitted* fits, uint16_t* codes) {
  return VisitFormat(from.format, [&]<class Source>(Source) {
    return VisitQuantized(format, [&]<class Codec>(Codec) {
      const auto kernel =
          from.dim >= kLanes ? EncodeRows<Source, Codec, kLanes> : EncodeRows<Source, Codec, 1>;
      return kernel(from, half_scales, fits, codes);
    });
  });
}

}  // namespace
}  // namespace tbe::cpu
