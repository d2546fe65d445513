// Kernels that read table rows in the order of the ids.
#pragma once

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"

namespace tbe::cpu {
namespace {

// A piece's ids, with their rows prefetched a fixed distance ahead. Holds copies, so that the
// compiler need not reload anything after a store.
class IdStream {
 public:
  TBE_INLINE explicit IdStream(const Piece& piece)
      : batch(*piece.batch),
        table(*piece.table),
        piece_(piece),
        distance_(PrefetchDistance(table.row_bytes)),
        horizon_(batch.UnitStart(piece.end) - distance_) {
    const int64_t first = batch.UnitStart(piece.begin);
    for (int64_t i = first; i < Min(first, horizon_) + distance_; ++i) {
      Prefetch(Address(i), Min<int64_t>(table.row_bytes, 1024));
    }
  }

  // Calls fn(position, row) for each id in [begin, end) that the table holds, and prefetches
  // `bytes` of later rows from byte `skip` on. Returns how many, or -1 if any id is bad.
  template <class Fn>
  TBE_INLINE int64_t Each(int64_t begin, int64_t end, int64_t skip, int64_t bytes, Fn&& fn) {
    int64_t count = end - begin;
    for (int64_t i = begin; i < end; ++i) {
      if (i < horizon_) Prefetch(Address(i + distance_) + skip, bytes);
      const int64_t id = batch.ids[i];
      if (table.Holds(id)) [[likely]] {
        fn(i, table.Row(id));
      } else if (batch.Rejects(id)) {
        fault = Min(fault, piece_.BadId(i));
        return -1;
      } else {
        --count;
      }
    }
    return count;
  }

  const Batch batch;
  const Table table;
  FaultKey fault = kNoFault;

 private:
  // Ids are not checked here, since a prefetch cannot fault.
  TBE_INLINE uintptr_t Address(int64_t i) const {
    return reinterpret_cast<uintptr_t>(table.data) +
           static_cast<uintptr_t>(batch.ids[i]) * table.row_bytes;
  }

  const Piece& piece_;
  const int64_t distance_, horizon_;
};

// Sum, mean and no pooling.
template <class Codec, int N, int K>
FaultKey Pool(const Piece& piece) {
  constexpr int kElementBytes = sizeof(typename Codec::Stored);
  IdStream ids(piece);
  const Batch& batch = ids.batch;
  const int dim = ids.table.dim;
  const int64_t block_bytes = Min(dim, N * K) * kElementBytes;
  const int64_t out_stride = piece.feature->stride * ElementBytes(batch.format);
  char* out = batch.values + piece.feature->ValueIndex(piece.begin) * ElementBytes(batch.format);
  int64_t end = batch.UnitStart(piece.begin);
  for (int64_t unit = piece.begin; unit < piece.end; ++unit, out += out_stride) {
    const int64_t begin = end;
    end = batch.UnitStart(unit + 1);
    for (int column = 0; column < dim; column += N * K) {
      Block<N, K> block(dim, column);
      const int64_t count = ids.Each(begin, end, block.start() * kElementBytes, block_bytes,
                                     [&](int64_t i, const char* row) TBE_LAMBDA {
                                       block.template Add<Codec>(row, batch.Weight(i));
                                     });
      block.Store(out, batch.format, count < 0 ? NotANumber() : batch.Scale(count));
    }
  }
  return ids.fault;
}

// The first maximum wins a tie, and a NaN beats everything.
template <class Codec, int N>
FaultKey PoolMax(const Piece& piece) {
  constexpr int kElementBytes = sizeof(typename Codec::Stored);
  constexpr int K = N == kLanes ? 4 : 1;
  IdStream ids(piece);
  const Batch& batch = ids.batch;
  const int dim = ids.table.dim;
  for (int64_t bag = piece.begin; bag < piece.end; ++bag) {
    const int64_t begin = batch.offsets[bag], end = batch.offsets[bag + 1];
    const int64_t index = piece.feature->ValueIndex(bag);
    for (int column = 0; column < dim; column += N * K) {
      const auto at = [&](int k) TBE_LAMBDA { return Min(column + k * N, dim - N); };
      Floats<N> best[K] = {};
      Ints<N> winners[K];
      for (Ints<N>& winner : winners) winner = Splat<Ints<N>>(-1);
      const int64_t count = ids.Each(
          begin, end, column * kElementBytes, Min(dim - column, N * K) * kElementBytes,
          [&](int64_t i, const char* row) TBE_LAMBDA {
#pragma GCC unroll 4
            for (int k = 0; k < K; ++k) {
              const Floats<N> x = Load<Codec, N>(row, at(k));
              const auto wins =
                  (winners[k] < 0) | (x > best[k]) | ((x != x) & (best[k] == best[k]));
              best[k] = wins ? x : best[k];
              winners[k] = wins ? Splat<Ints<N>>(static_cast<int32_t>(i - begin)) : winners[k];
            }
          });
      for (int k = 0; k < K; ++k) {
        VisitFormat(batch.format, [&]<class Out>(Out) TBE_LAMBDA {
          Store<Out, N>(batch.values, index + at(k),
                        count < 0 ? Splat<Floats<N>>(NotANumber()) : best[k]);
        });
        if (batch.winners) Write(batch.winners + index + at(k), winners[k]);
      }
    }
  }
  return ids.fault;
}

FaultKey Lookup(const Piece& piece) {
  const int dim = piece.table->dim;
  return VisitFormat(piece.table->format, [&]<class Codec>(Codec) {
    if (piece.batch->pooling == Pooling::kMax) {
      return dim >= kLanes ? PoolMax<Codec, kLanes>(piece) : PoolMax<Codec, 1>(piece);
    }
    return WithBlock(dim, [&](auto n, auto k) { return Pool<Codec, n, k>(piece); });
  });
}

// out[i] is the dot product of id i's row and its unit's cotangent; NaN in a bag with a bad id.
template <class Codec, class Cotangent>
FaultKey DotRows(const Piece& piece, float* out) {
  IdStream ids(piece);
  const Batch& batch = ids.batch;
  for (int64_t unit = piece.begin; unit < piece.end; ++unit) {
    const int64_t begin = batch.UnitStart(unit), end = batch.UnitStart(unit + 1);
    const int64_t index = piece.feature->ValueIndex(unit);
    const float scale = UnitScale(batch, ids.table, begin, end);
    const int64_t count =
        ids.Each(begin, end, 0, ids.table.row_bytes, [&](int64_t i, const char* row) TBE_LAMBDA {
          out[i] = scale * SumSlices(ids.table.dim, [&](auto n, int column) TBE_LAMBDA {
                     return Load<Codec, n>(row, column) *
                            Load<Cotangent, n>(batch.values, index + column);
                   });
        });
    for (int64_t i = begin; count < 0 && i < end; ++i) out[i] = NotANumber();
  }
  return ids.fault;
}

FaultKey WeightGrad(const Piece& piece, float* out) {
  return VisitFormat(piece.table->format, [&]<class Codec>(Codec) {
    return VisitFormat(piece.batch->format, [&]<class Cotangent>(Cotangent) {
      return DotRows<Codec, Cotangent>(piece, out);
    });
  });
}

}  // namespace
}  // namespace tbe::cpu
