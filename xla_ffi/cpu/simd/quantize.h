// The kernel that turns float rows into quantized ones.
#pragma once

#include "xla_ffi/common/quantized.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"

namespace tbe::cpu {
namespace {

// Joins four codes, each in 16 bits, into 4 * kBits.
template <int kBits>
TBE_INLINE uint32_t JoinFour(uint64_t x) {
  constexpr uint64_t kPair = (1 << 2 * kBits) - 1;
  x = (x | x >> (16 - kBits)) & (kPair | kPair << 32);
  return static_cast<uint32_t>(x | x >> (32 - 2 * kBits));
}

template <class Source, class Codec, int N>
int64_t QuantizeRows(const Table from, const Table to, int64_t begin, int64_t end, bool half_scales,
                     uint16_t* codes) {
  constexpr int kPerWord = 32 / Codec::kBits;
  const int dim = from.dim, words = CodeWords<Codec>(dim);
  for (int i = dim; i < words * kPerWord; ++i) codes[i] = 0;
  int64_t refused = -1;
  for (int64_t r = begin; r < end; ++r) {
    const char* const row = from.Row(r);
    const auto each = [&](auto fn) TBE_LAMBDA {  // The last vector may overlap the one before it.
      for (int column = 0; column < dim - N; column += N) fn(column, Load<Source, N>(row, column));
      fn(dim - N, Load<Source, N>(row, dim - N));
    };
    Floats<N> low = Load<Source, N>(row, 0), high = low;
    Words<N> spoilt{};
    each([&](int, Floats<N> x) TBE_LAMBDA {
      low = Min(low, x);
      high = Max(high, x);
      spoilt |= BitCast<Words<N>>(x - x);  // Zero unless x is NaN or infinite.
    });
    Fitted fit;
    const bool held =
        FitRow<Codec>(FoldLanes(low, [](auto a, auto b) TBE_LAMBDA { return Min(a, b); }),
                      FoldLanes(high, [](auto a, auto b) TBE_LAMBDA { return Max(a, b); }),
                      SumLanes(BitCast<Floats<N>>(spoilt)) == 0.0f, half_scales, fit);
    if (!held && refused < 0) refused = r;
    each([&](int column, Floats<N> x) TBE_LAMBDA {
      Write(codes + column, Narrow<N>(Codec::template Code<N>((x - fit.offset) * fit.factor)));
    });
    char* const out = to.Row(r);
    for (int w = 0; w < words; ++w) {
      uint32_t word = 0;
#pragma GCC unroll 4
      for (int i = 0; i < kPerWord; i += 4) {
        word |= JoinFour<Codec::kBits>(Read<uint64_t>(codes + w * kPerWord + i))
                << i * Codec::kBits;
      }
      Write(out + 4 * w, word);
    }
    memcpy(out + 4 * words, &fit.header, 4 * Codec::kHeaderWords);
  }
  return refused;
}

int64_t Quantize(const Table& from, const Table& to, int64_t begin, int64_t end, bool half_scales,
                 uint16_t* codes) {
  return VisitFormat(from.format, [&]<class Source>(Source) {
    return VisitQuantized(to.format, [&]<class Codec>(Codec) {
      const auto kernel =
          from.dim >= kLanes ? QuantizeRows<Source, Codec, kLanes> : QuantizeRows<Source, Codec, 1>;
      return kernel(from, to, begin, end, half_scales, codes);
    });
  });
}

}  // namespace
}  // namespace tbe::cpu
