// Reads table rows of any format as vectors.
#pragma once

#include "xla_ffi/common/quantized.h"
#include "xla_ffi/cpu/simd/columns.h"

namespace tbe::cpu {
namespace {

// Where a column starts in its row. For codes under 8 bits, it must start a byte.
template <class Codec>
TBE_INLINE constexpr int64_t ColumnByte(uint64_t column) {
  if constexpr (Quantized<Codec>) {
    return column / (8 / Codec::kBits);
  } else {
    return column * sizeof(typename Codec::Stored);
  }
}

// N elements from `at`, before any scale and bias. It may read on into the row's header.
template <class Codec, int N>
TBE_INLINE Floats<N> LoadUnscaled(const char* at) {
  if constexpr (!Quantized<Codec>) {
    return Load<Codec, N>(at, 0);
  } else if constexpr (Codec::kBits == 8) {
    return Codec::template Value<N>(WidenBytes<N>(Read<Bytes<N>>(at)));
  } else {
    constexpr uint32_t kMask = (1 << Codec::kBits) - 1;
    const Words<N> shifts = Iota<N>() * Codec::kBits;
    Words<N> words = Broadcast<N>(at);
#if defined(__AVX512F__)
    if constexpr (N == 16) {
      if constexpr (Codec::kBits == 4)
        words = Words<N>(_mm512_mask_set1_epi32(__m512i(words), 0xff00, Read<int32_t>(at + 4)));
      // A permutation reads only 4 bits of each lane, so it both masks and converts.
      return _mm512_maskz_permutexvar_ps(0xffff, __m512i(words >> (shifts & 31)),
                                         Codec::template Value<N>(Iota<N>() & kMask));
    }
#else
    if constexpr (N * Codec::kBits > 32) words = shifts < 32 ? words : Broadcast<N>(at + 4);
#endif
    if constexpr (kLanes > 4) {
      return Codec::template Value<N>(words >> (shifts & 31) & kMask);
    } else {  // SSE2 cannot shift each lane by its own count.
      const Words<N> units = Splat<Words<N>>(1u) << shifts;
      return Codec::template Value<N>(words & (units * kMask)) * (1.0f / Convert<float, N>(units));
    }
  }
}

// `offset` is where the header starts.
template <class Codec>
TBE_INLINE Affine OpenRow(const char* row, int64_t offset) {
  if constexpr (!Quantized<Codec>) {
    return {1.0f, 0.0f};
  } else {
    Header header = {};
    memcpy(&header, row + offset, 4 * Codec::kHeaderWords);
    return Codec::Open(header);
  }
}

template <class Codec>
TBE_INLINE int64_t HeaderOffset(int dim) {
  if constexpr (Quantized<Codec>) return 4 * CodeWords<Codec>(dim);
  return 0;
}

template <class Codec, int N>
TBE_INLINE Floats<N> LoadScaled(const char* row, int dim, int column) {
  const Floats<N> x = LoadUnscaled<Codec, N>(row + ColumnByte<Codec>(column));
  if constexpr (!Quantized<Codec>) return x;
  const Affine affine = OpenRow<Codec>(row, HeaderOffset<Codec>(dim));
  return affine.scale * x + affine.bias;
}

}  // namespace
}  // namespace tbe::cpu
