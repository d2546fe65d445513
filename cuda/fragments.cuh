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

// The most columns that one RowPart takes. Quantized rows are short, so that the work on each id
// outweighs their loads unless few lanes share it.
template <class Codec>
__host__ __device__ constexpr int WidestPart() {
  if constexpr (Quantized<Codec>) {
    return 16;
  } else {
    return 16 / sizeof(typename Codec::Stored);
  }
}

// What a table's address must be a multiple of, for a RowPart of `width` columns.
template <class Codec>
__host__ __device__ constexpr int PartAlignment(int width) {
  if constexpr (Quantized<Codec>) {
    return sizeof(uint32_t) * (width == WidestPart<Codec>() ? Codec::kHeaderWords : 1);
  } else {
    return width * sizeof(typename Codec::Stored);
  }
}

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
  __device__ __forceinline__ void Load(const char* row, int dim, int column) {
    const auto* const words = reinterpret_cast<const uint32_t*>(row);
    LoadWords<kWords>(words + column * Codec::kBits / 32, codes_);
    LoadWords<Codec::kHeaderWords>(words + CodeWords<Codec>(dim), header_.words);
  }

  __device__ __forceinline__ Fragment<float, V> Decode(int column) const {
    const Affine affine = Codec::Open(header_);
    const int skipped = V * Codec::kBits < 32 ? column * Codec::kBits % 32 : 0;
    Fragment<float, V> x;
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const uint32_t word = codes_[v * Codec::kBits / 32] >> skipped;
      const uint32_t code = word >> v * Codec::kBits % 32 & ((1 << Codec::kBits) - 1);
      x[v] = affine.scale * Codec::template Value<1>(code) + affine.bias;
    }
    return x;
  }

 private:
  static constexpr int kWords = (V * Codec::kBits + 31) / 32;

  template <int kCount>
  static __device__ __forceinline__ void LoadWords(const uint32_t* from, uint32_t* to) {
    constexpr int kEach = PartAlignment<Codec>(V) / sizeof(uint32_t);
#pragma unroll
    for (int w = 0; w < kCount; w += kEach) {
      Write(to + w, __ldg(reinterpret_cast<const Bits<kEach * sizeof(uint32_t)>*>(from + w)));
    }
  }

  uint32_t codes_[kWords] = {};
  Header header_ = {};
};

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

// Starts a row on its way from memory. A long row's later loads overlap without this.
__device__ __forceinline__ void Prefetch([[maybe_unused]] const void* row,
                                         [[maybe_unused]] int bytes) {
#if defined(__CUDA_ARCH__)
  constexpr int kMost = 1024, kStride = 128;
  for (int at = 0; at < Min(bytes, kMost); at += kStride)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(row) + at));
#endif
}

}  // namespace tbe::gpu
