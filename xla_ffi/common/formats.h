// Row codecs: how a stored element becomes a float32 and back.
#pragma once

#include "xla_ffi/common/lanes.h"
#include "xla_ffi/common/type_list.h"

namespace tbe {

// Each codec has:
//   Decode(stored)          exact;
//   Encode(x)               rounds to nearest, ties to even;
//   Dither(x, noise)        moves x to one of the two storable values beside it, chosen by 16
//                           random bits so that the mean is x (stochastic rounding);
//   kLargest                its largest finite value.
struct Float32 {
  using Stored = float;
  static constexpr float kLargest = 0x1.fffffep127f;

  template <int N>
  static TBE_INLINE Floats<N> Decode(Floats<N> stored) {
    return stored;
  }
  template <int N>
  static TBE_INLINE Floats<N> Encode(Floats<N> x) {
    return x;
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  static constexpr float kLargest = 0x1.fep127f;

  template <int N>
  static TBE_INLINE Floats<N> Decode(Halves<N> stored) {
    return BitCast<Floats<N>>(Widen<N>(stored) << 16);
  }
  template <int N>
  static TBE_INLINE Halves<N> Encode(Floats<N> x) {
    const auto bits = BitCast<Words<N>>(x);
    const Words<N> rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return Narrow<N>(x == x ? rounded : Splat<Words<N>>(0x7fc0u));
  }
  template <int N>
  static TBE_INLINE Floats<N> Dither(Floats<N> x, Words<N> noise) {
    return x == x ? BitCast<Floats<N>>((BitCast<Words<N>>(x) + noise) & 0xffff0000u) : x;
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr float kLargest = 65504.0f;

  template <int N>
  static TBE_INLINE Floats<N> Decode(Halves<N> stored) {
    return HalfToFloat<N>(stored);
  }
  template <int N>
  static TBE_INLINE Halves<N> Encode(Floats<N> x) {
    return FloatToHalf<N>(x);
  }
  template <int N>
  static TBE_INLINE Floats<N> Dither(Floats<N> x, Words<N> noise) {
    using F = Floats<N>;
    using W = Words<N>;
    // Subnormal halves are spaced like the smallest normal ones, so they are rounded up there.
    const F lift = Abs(x) < 0x1p-14f ? Splat<F>(0x1p-14f) : F{};
    const F magnitude = BitCast<F>((BitCast<W>(Abs(x) + lift) + (noise >> 3)) & ~0x1fffu) - lift;
    return x == x ? BitCast<F>(BitCast<W>(magnitude) | (BitCast<W>(x) & 0x80000000u)) : x;
  }
};

// quantized.h has the codecs from kInt8 on. Only tables take those formats.
enum class Format : int32_t { kFloat32, kBFloat16, kFloat16, kInt8, kInt4, kInt2, kFloat8 };
using FloatCodecs = TypeList<Float32, BFloat16, Float16>;

// Returns fn(codec), for a float format.
template <class Fn>
TBE_INLINE auto VisitFormat(Format format, Fn&& fn) {
  return Visit(FloatCodecs{}, static_cast<int>(format), fn);
}

TBE_INLINE int ElementBytes(Format format) { return format == Format::kFloat32 ? 4 : 2; }

// Reads N elements, starting at element `index`.
template <class Codec, int N>
TBE_INLINE Floats<N> Load(const void* data, int64_t index) {
  using Stored = typename Codec::Stored;
  return Codec::template Decode<N>(
      Read<Vector<Stored, N>>(static_cast<const Stored*>(data) + index));
}

template <class Codec, int N>
TBE_INLINE void Store(void* data, int64_t index, Floats<N> x) {
  Write(static_cast<typename Codec::Stored*>(data) + index, Codec::template Encode<N>(x));
}

// The SplitMix64 finalizer applied to state + value: a well-spread hash of the pair.
TBE_INLINE uint64_t Mix(uint64_t state, uint64_t value) {
  uint64_t x = state + (value + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
  return x ^ (x >> 31);
}

// How one row's updated weights are rounded. The noise depends on the stream (seed, step and
// table), the row's key and the column, never on threads or vector width.
class Rounding {
 public:
  TBE_INLINE Rounding(bool stochastic, uint64_t stream, uint64_t key)
      : stochastic_(stochastic), seed_(stochastic ? static_cast<uint32_t>(Mix(stream, key)) : 0) {}

  // The value to store in columns [column, column + N). An update never overflows to infinity.
  template <class Codec, int N>
  TBE_INLINE Floats<N> Apply(Floats<N> x, int column) const {
    if constexpr (sizeof(typename Codec::Stored) == sizeof(float)) {
      return x;
    } else {
      x = Min(Max(x, Splat<Floats<N>>(-Codec::kLargest)), Splat<Floats<N>>(Codec::kLargest));
      if (!stochastic_) return x;
      const Words<N> hash = Iota<N>() * kGolden + (seed_ + static_cast<uint32_t>(column) * kGolden);
      return Codec::template Dither<N>(x, ((hash ^ (hash >> 15)) * 0x85ebca6bu) >> 16);
    }
  }

 private:
  static constexpr uint32_t kGolden = 0x9e3779b9u;
  bool stochastic_;
  uint32_t seed_;
};

}  // namespace tbe
