// The kernels that check ids and list rows, units, entries and terms, a vector at a time.
#pragma once

#include <bit>
#include <type_traits>

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"

namespace tbe::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);  // An entry's row is its low half.

// Calls fn(Int<N>, i) on slices that cover [0, count), and returns whether no lane of what it
// returned has its top bit set.
template <int N, class Fn>
TBE_INLINE bool NoSigns(int64_t count, Fn&& fn) {
  if constexpr (N > 1) {
    if (count < N) return count == 0 || NoSigns<1>(count, fn);
  }
  decltype(fn(Int<N>{}, 0)) signs{};
  Cover<N>(count, [&](int64_t i) TBE_LAMBDA { signs |= fn(Int<N>{}, i); });
  return !AnyBit(signs >> (8 * sizeof(signs) / N - 1));
}

// N values from an array that is read in order, as unsigned numbers.
template <int N, class T>
TBE_INLINE Vector<std::make_unsigned_t<T>, N> ReadNext(const T* values) {
  __builtin_prefetch(values + kStreamAhead / sizeof(T));
  return Read<Vector<std::make_unsigned_t<T>, N>>(values);
}

bool NeverFall(Indices indices, int64_t count) {
  return VisitIndices(indices, [&]<class T>(const T* values) {
    return NoSigns<kVectorBytes / sizeof(T)>(count - 1, [&](auto n, int64_t i) TBE_LAMBDA {
      const auto next = ReadNext<n>(values + i + 1);
      return next | (next - Read<decltype(+next)>(values + i));
    });
  });
}

bool AllValid(Indices indices, int64_t first, int64_t count, int64_t rows) {
  return VisitIndices(indices, [&]<class Id>(const Id* ids) {
    using Unsigned = std::make_unsigned_t<Id>;
    return NoSigns<kVectorBytes / sizeof(Id)>(count, [&](auto n, int64_t i) TBE_LAMBDA {
      const auto above_padding = ReadNext<n>(ids + first + i) - static_cast<Unsigned>(kPaddingId);
      return above_padding | (static_cast<Unsigned>(rows) - above_padding);
    });
  });
}

bool ListRows(Indices indices, int64_t first, int64_t count, const Table& table,
              const char** rows) {
  const auto base = reinterpret_cast<uint64_t>(table.data);
  const uint64_t row_bytes = static_cast<uint32_t>(table.row_bytes);
  return VisitIndices(indices, [&]<class Id>(const Id* ids) {
    const auto last = static_cast<std::make_unsigned_t<Id>>(table.rows - 1);
    return NoSigns<kVectorBytes / sizeof(uint64_t)>(count, [=](auto n, int64_t i) TBE_LAMBDA {
      const auto id = ReadNext<n>(ids + first + i);
      Write(rows + i, base + Convert<uint64_t, n>(id) * row_bytes);
      return id | (last - id);
    });
  });
}

bool ListBounds(Indices indices, int64_t first, int64_t units, int32_t* bounds) {
  return VisitIndices(indices, [&]<class T>(const T* offsets) {
    const auto start = static_cast<uint32_t>(offsets[first]);
    return NoSigns<kVectorBytes / sizeof(T)>(units + 1, [=](auto n, int64_t i) TBE_LAMBDA {
      const Words<n> bound = Convert<uint32_t, n>(ReadNext<n>(offsets + first + i)) - start;
      Write(bounds + i, bound);
      return -(bound ^ (Iota<n>() + static_cast<uint32_t>(i)));
    });
  });
}

template <class Id>
bool ListEntriesOf(const Id* ids, const Batch& shared, int64_t begin, int64_t end, uint64_t rows,
                   uint64_t source, Entry* entries) {
  constexpr int N = kVectorBytes / sizeof(Entry);
  const Batch batch = shared;
  const int64_t first = batch.UnitStart(begin), last = batch.UnitStart(end);
  Vector<uint64_t, N> wide_signs{};
  uint64_t signs = 0;
  const auto put = [&]<int kCount>(Int<kCount>, int64_t i, auto sources, auto& seen) TBE_LAMBDA {
    using V = Vector<uint64_t, kCount>;
    const V row = Min(Convert<uint64_t, kCount>(Read<Vector<Id, kCount>>(ids + i)), Splat<V>(rows));
    seen |= rows - 1 - row;
    __builtin_prefetch(entries + (i - first) + kStreamAhead / sizeof(Entry), 1);
    Write(entries + (i - first), row | sources << 32);
  };
  int64_t i = first;
  if (!batch.pooled()) {
    for (; i + N <= last; i += N, source += N)
      put(Int<N>{}, i, source + Convert<uint64_t, N>(Iota<N>()), wide_signs);
    begin = i;
  }
  // A bag's last vector runs on into the next bags, which then overwrite it.
  for (int64_t unit = begin; unit < end; ++unit, ++source) {
    const int64_t stop = batch.UnitStart(unit + 1);
    if (stop + N <= last) {
      do put(Int<N>{}, i, source, wide_signs);
      while ((i += N) < stop);
    } else {
      for (; i < stop; ++i) put(Int<1>{}, i, source, signs);
    }
    i = stop;
  }
  return !AnyBit((wide_signs | signs) >> 63);
}

bool ListEntries(const Batch& batch, int64_t begin, int64_t end, int64_t rows, uint32_t source,
                 Entry* entries) {
  return VisitIndices(batch.ids, [&](const auto* ids) {
    return ListEntriesOf(ids, batch, begin, end, rows, source, entries);
  });
}

// Writes the lanes of `rows` that differ from those of `before`, and their `places`. Returns how
// many; what follows them is overwritten.
TBE_INLINE int KeepChanges(uint32_t rows, uint32_t before, uint32_t places, uint32_t* kept_rows,
                           int32_t* kept_places) {
  Write(kept_rows, rows);
  Write(kept_places, places);
  return rows != before;
}

#if defined(__AVX512F__)
constexpr int kRunLanes = 8;
TBE_INLINE int KeepChanges(Words<8> rows, Words<8> before, Words<8> places, uint32_t* kept_rows,
                           int32_t* kept_places) {
  const __mmask8 changed = _mm256_cmpneq_epi32_mask(__m256i(rows), __m256i(before));
  Write(kept_rows, _mm256_maskz_compress_epi32(changed, __m256i(rows)));
  Write(kept_places, _mm256_maskz_compress_epi32(changed, __m256i(places)));
  return __builtin_popcount(changed);
}
#else
constexpr int kRunLanes = 1;
#endif

int64_t ListRuns(const Entry* entries, int64_t count, uint32_t* rows, int32_t* bounds) {
  rows[0] = entries[0].row;
  bounds[0] = 0;
  int64_t runs = 1, i = 1;
  const auto take = [&]<int N>(Int<N>) TBE_LAMBDA {
    const auto rows_at = [&](int64_t at) TBE_LAMBDA {
      return Convert<uint32_t, N>(Read<Vector<uint64_t, N>>(entries + at));
    };
    for (; i + N <= count; i += N) {
      runs += KeepChanges(rows_at(i), rows_at(i - 1), Iota<N>() + static_cast<uint32_t>(i),
                          rows + runs, bounds + runs);
    }
  };
  take(Int<kRunLanes>{});
  take(Int<1>{});
  return runs;
}

void ListTerms(const Entry* entries, int64_t count, Sources sources, const char** terms,
               float* weights) {
  if (sources.listed) {
    for (int64_t i = 0; i < count; ++i) {
      const Source source = sources.listed[entries[i].source];
      terms[i] = source.cotangent;
      weights[i] = source.scale;
    }
    return;
  }
  const auto first = reinterpret_cast<uint64_t>(sources.first);
  const auto list = [&]<int N>(Int<N>) TBE_LAMBDA {
    Cover<N>(count, [&](int64_t i) TBE_LAMBDA {
      const auto source = Read<Vector<uint64_t, N>>(entries + i) >> 32;
      Write(terms + i, first + source * static_cast<uint64_t>(sources.stride));
    });
  };
  constexpr int kWidth = kVectorBytes / sizeof(Entry);
  count >= kWidth ? list(Int<kWidth>{}) : list(Int<1>{});
}

}  // namespace
}  // namespace tbe::cpu
