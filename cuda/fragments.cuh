// One thread's few columns of a row, moved in a single load or store of up to 16 bytes.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "xla_ffi/common/quantized.h"

namespace tbe::gpu {

template <int kBytes>
using Bits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

__host__ __device__ __forceinline__ bool IsAligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

template <class T, int V>
struct Fragment {
  T values[V];
  __device__ __forceinline__ T& operator[](int v) { return values[v]; }
  __device__ __forceinline__ const T& operator[](int v) const { return values[v]; }
};

// V stored elements, not yet decoded, so that other loads can be issued before this one arrives.
template <class Codec, int V>
class Packed {
 public:
  using Stored = typename Codec::Stored;
  static constexpr int kBytes = V * sizeof(Stored);

  // The address must be a multiple of kBytes.
  __device__ __forceinline__ void Load(const void* data, int64_t index) {
    bits_ = *reinterpret_cast<const Bits<kBytes>*>(static_cast<const Stored*>(data) + index);
  }

  // As Load, through the read-only cache: the kernel must not write this memory.
  __device__ __forceinline__ void LoadConstant(const void* data, int64_t index) {
    bits_ = __ldg(reinterpret_cast<const Bits<kBytes>*>(static_cast<const Stored*>(data) + index));
  }

  // As LoadConstant, for a column of an output or cotangent, where the dims before it may be odd.
  __device__ __forceinline__ void LoadUnaligned(const void* data, int64_t index) {
    const Stored* const at = static_cast<const Stored*>(data) + index;
    if (IsAligned(at, kBytes)) return LoadConstant(at, 0);
    Fragment<Stored, V> stored;
#pragma unroll
    for (int v = 0; v < V; ++v) stored[v] = __ldg(at + v);
    bits_ = BitCast<Bits<kBytes>>(stored);
  }

  __device__ __forceinline__ Fragment<float, V> Decode() const {
    const auto stored = BitCast<Fragment<Stored, V>>(bits_);
    Fragment<float, V> x;
#pragma unroll
    for (int v = 0; v < V; ++v) x[v] = Codec::template Decode<1>(stored[v]);
    return x;
  }

 private:
  Bits<kBytes> bits_ = {};
};

// V columns of a table's row, of any format, from a column that is a multiple of V.
template <class Codec, int V, bool kQuantized = Quantized<Codec>>
class RowPart {
 public:
  __device__ __forceinline__ void Load(const char* row, int, int column) {
    packed_.LoadConstant(row, column);
  }
  __device__ __forceinline__ Fragment<float, V> Decode(int) const { return packed_.Decode(); }

 private:
  Packed<Codec, V> packed_;
};

template <class Codec, int V>
class RowPart<Codec, V, true> {
 public:
  static_assert(32 % (V * Codec::kBits) == 0, "the codes must lie in one word");

  __device__ __forceinline__ void Load(const char* row, int dim, int column) {
    const auto* const words = reinterpret_cast<const uint32_t*>(row);
    codes_ = __ldg(words + column * Codec::kBits / 32);
#pragma unroll
    for (int w = 0; w < Codec::kHeaderWords; ++w)
      header_.words[w] = __ldg(words + CodeWords<Codec>(dim) + w);
  }

  __device__ __forceinline__ Fragment<float, V> Decode(int column) const {
    const Affine affine = Codec::Open(header_);
    const uint32_t codes = codes_ >> column * Codec::kBits % 32;
    Fragment<float, V> x;
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const uint32_t code = codes >> v * Codec::kBits & ((1 << Codec::kBits) - 1);
      x[v] = affine.scale * Codec::template Value<1>(code) + affine.bias;
    }
    return x;
  }

 private:
  uint32_t codes_ = 0;
  Header header_ = {};
};

// The most columns that one RowPart takes: 16 bytes of floats, or a word of codes up to 8.
template <class Codec>
__host__ __device__ constexpr int WidestPart() {
  if constexpr (Quantized<Codec>) {
    return Codec::kBits == 8 ? 4 : 8;
  } else {
    return 16 / sizeof(typename Codec::Stored);
  }
}

template <class Codec, int V>
__device__ __forceinline__ Fragment<float, V> LoadFragment(const void* data, int64_t index) {
  Packed<Codec, V> packed;
  packed.Load(data, index);
  return packed.Decode();
}

// V elements of an output's cotangent.
template <int V>
__device__ __forceinline__ Fragment<float, V> LoadValues(const void* data, Format format,
                                                         int64_t index) {
  constexpr int kEach = V < 4 ? V : 4;
  Fragment<Fragment<float, kEach>, V / kEach> parts;
  VisitFormat(format, [&](auto codec) {
#pragma unroll
    for (int p = 0; p < V / kEach; ++p) {
      Packed<decltype(codec), kEach> packed;
      packed.LoadUnaligned(data, index + p * kEach);
      parts[p] = packed.Decode();
    }
  });
  return BitCast<Fragment<float, V>>(parts);
}

// Stores are as wide as the address allows; with kAligned, it is known to allow the widest.
template <class Codec, bool kAligned = true, int V>
__device__ __forceinline__ void StoreFragment(void* data, int64_t index,
                                              const Fragment<float, V>& x) {
  using Stored = typename Codec::Stored;
  constexpr int kEach = V * sizeof(Stored) > 16 ? 16 / sizeof(Stored) : V;
  using Wide = Bits<kEach * sizeof(Stored)>;
  Stored* const at = static_cast<Stored*>(data) + index;
  const bool wide = kAligned || IsAligned(at, sizeof(Wide));
#pragma unroll
  for (int first = 0; first < V; first += kEach) {
    Fragment<Stored, kEach> stored;
#pragma unroll
    for (int v = 0; v < kEach; ++v) stored[v] = Codec::template Encode<1>(x[first + v]);
    if (wide) {
      *reinterpret_cast<Wide*>(at + first) = BitCast<Wide>(stored);
    } else {
#pragma unroll
      for (int v = 0; v < kEach; ++v) at[first + v] = stored[v];
    }
  }
}

// Starts a row's cache line on its way from memory.
__device__ __forceinline__ void Prefetch([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__)
  asm volatile("prefetch.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace tbe::gpu
