// The kernels that list a piece's rows and units in the usual case, where every id is in its table.
#pragma once

#include <type_traits>

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"

namespace tbe::cpu {
namespace {

template <class Id, int N>
bool ListRowsOf(const Id* ids, int64_t count, const Table& table, const char** rows) {
  using Unsigned = std::make_unsigned_t<Id>;
  const auto base = reinterpret_cast<uint64_t>(table.data);
  const uint64_t row_bytes = static_cast<uint32_t>(table.row_bytes);
  const auto last = static_cast<Unsigned>(table.rows - 1);
  Vector<Unsigned, N> signs{};
  Cover<N>(count, [&](int64_t i) TBE_LAMBDA {
    __builtin_prefetch(ids + i + kStreamAhead / sizeof(Id));
    const auto id = Read<Vector<Unsigned, N>>(ids + i);
    signs |= id | (last - id);
    Write(rows + i, base + Convert<uint64_t, N>(id) * row_bytes);
  });
  return !AnyBit(signs >> (8 * sizeof(Id) - 1));
}

bool ListRows(Indices ids, int64_t first, int64_t count, const Table& table, const char** rows) {
  return count == 0 || VisitIndices(ids, [&]<class Id>(const Id* values) {
           constexpr int kWidth = kVectorBytes / sizeof(uint64_t);
           const auto list = count >= kWidth ? ListRowsOf<Id, kWidth> : ListRowsOf<Id, 1>;
           return list(values + first, count, table, rows);
         });
}

template <class T, int N>
bool ListBoundsOf(const T* offsets, int64_t count, int32_t* bounds) {
  const T first = offsets[0];
  Words<N> uneven{};
  Cover<N>(count, [&](int64_t i) TBE_LAMBDA {
    const Words<N> bound = Convert<uint32_t, N>(Read<Vector<T, N>>(offsets + i) - first);
    uneven |= bound ^ (Iota<N>() + static_cast<uint32_t>(i));
    Write(bounds + i, bound);
  });
  return !AnyBit(uneven);
}

bool ListBounds(Indices offsets, int64_t first, int64_t units, int32_t* bounds) {
  return VisitIndices(offsets, [&]<class T>(const T* values) {
    constexpr int kWidth = kVectorBytes / sizeof(T);
    const auto list = units >= kWidth ? ListBoundsOf<T, kWidth> : ListBoundsOf<T, 1>;
    return list(values + first, units + 1, bounds);
  });
}

}  // namespace
}  // namespace tbe::cpu
