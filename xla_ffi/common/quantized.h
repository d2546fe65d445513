// Quantized row formats. A row is its codes, lowest bits first and zero-padded to a multiple of
// 4 bytes, then a header of one or two 32-bit words. docs/serving.md has the formulas.
#pragma once

#include "xla_ffi/common/formats.h"

namespace tbe {

// An element is scale * Value(code) + bias.
struct Affine {
  float scale, bias;
};

template <int N>
struct Headers {
  Words<N> words[2];
};
using Header = Headers<1>;

// How N rows are encoded: their headers, and code = Code((x - offset) * factor).
template <int N>
struct Fits {
  Headers<N> header;
  Floats<N> offset, factor;
};
using Fitted = Fits<1>;

// Each codec has kBits, kHeaderWords, and:
//   Open(header)                  the row's Affine;
//   Value(codes), Code(x)         a code's value, and the nearest code to x;
//   Fit(low, high, half_scales)   the encoding of a row with this range. If the format cannot hold
//                                 it, or the range is NaN, the header opens to a NaN or an
//                                 infinity.
template <int kCodeBits>
struct Integers {
  static constexpr int kBits = kCodeBits;
  static constexpr int kHeaderWords = kBits == 8 ? 2 : 1;
  static constexpr float kTop = (1 << kBits) - 1;

  static TBE_INLINE Affine Open(Header header) {
    if constexpr (kBits == 8) {
      return BitCast<Affine>(header);
    } else {
#if defined(__F16C__) && !defined(__CUDACC__)  // One instruction converts both.
      const Floats<4> both = _mm_cvtph_ps(_mm_cvtsi32_si128(header.words[0]));
      return {both[0], both[1]};
#else
      return {HalfToFloat<1>(static_cast<uint16_t>(header.words[0])),
              HalfToFloat<1>(static_cast<uint16_t>(header.words[0] >> 16))};
#endif
    }
  }

  template <int N>
  static TBE_INLINE Floats<N> Value(Words<N> codes) {
    return Convert<float, N>(BitCast<Ints<N>>(codes));
  }

  // Adding 2^23 rounds to an integer, ties to even, and leaves it in the low bits.
  template <int N>
  static TBE_INLINE Words<N> Code(Floats<N> x) {
    const Floats<N> clamped = Min(Max(Floats<N>{}, x), Splat<Floats<N>>(kTop));
    return BitCast<Words<N>>(clamped + 0x1p23f) & 0xffu;
  }

  template <int N>
  static TBE_INLINE Fits<N> Fit(Floats<N> low, Floats<N> high, bool half_scales) {
    using F = Floats<N>;
    const auto halved = [](F x) TBE_LAMBDA { return HalfToFloat<N>(FloatToHalf<N>(x)); };
    if constexpr (kBits == 8) {
      const F range = high - low, scale = range / kTop;
      return {{{BitCast<Words<N>>(half_scales ? halved(scale) : scale),
                BitCast<Words<N>>(half_scales ? halved(low) : low)}},
              low,
              kTop / (range + 1e-8f)};
    } else {
      const F bias = halved(low), step = halved((high - bias) / kTop);
      const F scale = step == 0.0f ? Splat<F>(1.0f) : step;
      const Words<N> both = Widen<N>(FloatToHalf<N>(scale)) | Widen<N>(FloatToHalf<N>(bias)) << 16;
      return {{{both, Words<N>{}}}, bias, 1.0f / scale};
    }
  }
};

// e4m3fn. A code's bits, moved into a float16's, give its value over 256.
struct Float8 {
  static constexpr int kBits = 8;
  static constexpr int kHeaderWords = 1;
  static constexpr float kTop = 448.0f;

  static TBE_INLINE Affine Open(Header header) {
    return {BitCast<float>(header.words[0]) * 256.0f, 0.0f};
  }

  template <int N>
  static TBE_INLINE Floats<N> Value(Words<N> codes) {
    return HalfToFloat<N>(Narrow<N>((codes + (codes & 0x80u)) << 7));
  }

  template <int N>
  static TBE_INLINE Words<N> Code(Floats<N> x) {
    using W = Words<N>;
    const Floats<N> size = Min(Splat<Floats<N>>(kTop), Abs(x));
    const W bits = BitCast<W>(size);
    // The last place of 2^14 is 2^-9, the step between subnormal codes.
    const W subnormal = BitCast<W>(size + 0x1p14f) & 0xffu;
    const W normal = (bits - (120u << 23) + 0x7ffffu + ((bits >> 20) & 1u)) >> 20;
    return (size < 0x1p-6f ? subnormal : normal) | ((BitCast<W>(x) >> 24) & 0x80u);
  }

  template <int N>
  static TBE_INLINE Fits<N> Fit(Floats<N> low, Floats<N> high, bool) {
    const Floats<N> scale = Max(Max(-low, high) / kTop, Splat<Floats<N>>(0x1p-126f));
    return {{{BitCast<Words<N>>(scale), Words<N>{}}}, Floats<N>{}, 1.0f / scale};
  }
};

// In the order of Format.
using QuantizedCodecs = TypeList<Integers<8>, Integers<4>, Integers<2>, Float8>;
inline constexpr int kFirstQuantized = FloatCodecs::kSize;

template <class Codec>
concept Quantized = requires { Codec::kHeaderWords; };

TBE_INLINE bool IsQuantized(Format format) { return static_cast<int>(format) >= kFirstQuantized; }

template <class Fn>
TBE_INLINE auto VisitQuantized(Format format, Fn&& fn) {
  return Visit(QuantizedCodecs{}, static_cast<int>(format) - kFirstQuantized, fn);
}

// Returns fn(codec) for a table's format, float or quantized.
template <class Fn>
TBE_INLINE auto VisitRowFormat(Format format, Fn&& fn) {
  return IsQuantized(format) ? VisitQuantized(format, fn) : VisitFormat(format, fn);
}

template <class Codec>
TBE_INLINE constexpr int CodeWords(int dim) {
  return (dim * Codec::kBits + 31) / 32;
}

template <class Codec>
TBE_INLINE constexpr int RowBytes(int dim) {
  if constexpr (Quantized<Codec>) {
    return 4 * (CodeWords<Codec>(dim) + Codec::kHeaderWords);
  } else {
    return dim * sizeof(typename Codec::Stored);
  }
}

// Returns whether a fitted row can be held. If not, the row is made to read as NaN.
template <class Codec>
TBE_INLINE bool Seal(Header& header, bool finite) {
  const Affine affine = Codec::Open(header);
  if (finite && IsFinite(affine.scale) && IsFinite(affine.bias)) return true;
  header = {{~0u, ~0u}};
  return false;
}

template <class Codec>
TBE_INLINE bool FitRow(float low, float high, bool finite, bool half_scales, Fitted& fitted) {
  fitted = Codec::template Fit<1>(low, high, half_scales);
  return Seal<Codec>(fitted.header, finite);
}

}  // namespace tbe
