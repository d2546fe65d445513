// The optimizer step for rows that fit in registers. Each row's gradient is summed and applied at
// once, so the waits for cotangents and for the table overlap.
#pragma once

#include "xla_ffi/common/optimizers.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"
#include "xla_ffi/cpu/simd/update.h"

namespace tbe::cpu {
namespace {

// A row takes long enough here that asking for more at once only delays the first.
inline constexpr int64_t kMostAhead = 32;

// The `Row` of optimizers.h, as K vectors of N lanes. The last may overlap the one before it.
template <int N, int K>
struct HeldRow {
  const int64_t last;  // The last vector's column.
  const Ints<N> own;   // Its lanes that no other vector has.
  const float width;
  float squares = 0.0f;
  float* slots[kMaxSlots] = {};
  Floats<N> weights[K] = {}, grads[K] = {};
  Floats<N> last_states[kMaxSlots] = {};  // Read before the overlap is written.

  struct Slice {
    HeldRow& row;
    int k;
    int64_t column;

    TBE_INLINE Floats<N> weight() const { return row.weights[k]; }
    TBE_INLINE Floats<N> grad() const { return row.grads[k]; }
    TBE_INLINE void keep(Floats<N> x) const { row.grads[k] = x; }
    TBE_INLINE Floats<N> state(int slot) const {
      return k == K - 1 ? row.last_states[slot] : Read<Floats<N>>(row.slots[slot] + column);
    }
    TBE_INLINE void set_state(int slot, Floats<N> x) const {
      tbe::Write(row.slots[slot] + column, x);
    }
  };

  // Calls fn(k, column) for each vector.
  template <class Fn>
  TBE_INLINE void Each(Fn&& fn) const {
#pragma GCC unroll 16
    for (int k = 0; k < K; ++k) fn(k, k < K - 1 ? k * N : last);
  }

  TBE_INLINE float dim() const { return width; }
  TBE_INLINE float grad_squares() const { return squares; }
  TBE_INLINE float state(int slot) const { return *slots[slot]; }
  TBE_INLINE void set_state(int slot, float value) { *slots[slot] = value; }

  template <class Fn>
  TBE_INLINE float Sum(Fn&& fn) {
    Floats<N> sums[2] = {};  // Two chains hide the add's latency.
    Each([&](int k, int64_t column) TBE_LAMBDA {
      Floats<N> x = fn(Slice{*this, k, column});
      if (N > 1 && K > 1 && k == K - 1) x = own ? x : Floats<N>{};
      sums[k % 2] = k < 2 ? x : sums[k % 2] + x;
    });
    return SumLanes(K > 1 ? sums[0] + sums[1] : sums[0]);
  }

  template <class Fn>
  TBE_INLINE void Write(Fn&& fn) {
    Each([&](int k, int64_t column) TBE_LAMBDA { weights[k] = fn(Slice{*this, k, column}); });
  }
};

// Asks for the rows and terms that come before those which SumAndUpdate's loop asks for.
[[gnu::noinline]] void PrefetchFirst(const Table& table, const Training& training,
                                     const uint32_t* rows, const Strip& terms, Format format,
                                     int64_t distance) {
  for (int64_t i = 0; i < Min(distance, terms.units); ++i)
    PrefetchForUpdate(table, training, rows[i]);
  for (int64_t i = 0; i < kMostAhead; ++i)
    Prefetch(terms.rows[i], table.dim * ElementBytes(format));
}

// The formats and the optimizer are chosen from `Codecs` and `Rules` anew for each row, so that the
// code grows with the sum of the choices and not with their product. A list of one costs no branch.
template <int N, int K, class Codecs, class Rules>
int64_t SumAndUpdate(const Table& shared_table, const Training& shared_training,
                     const Step& shared_step, const uint32_t* rows, const Strip& shared_terms,
                     Format format) {
  const Table table = shared_table;
  const Training training = shared_training;
  const Step step = shared_step;
  const Strip terms = shared_terms;
  const int64_t distance = Min(UpdateDistance(table, training), kMostAhead);
  const char* const* const ahead = terms.rows + kMostAhead;
  const Ints<N> own = OwnLanes<N>(table.dim);
  PrefetchFirst(shared_table, shared_training, rows, shared_terms, format, distance);
  int64_t skipped = -1;
  for (int64_t unit = 0; unit < terms.units; ++unit) {
    const int64_t id = rows[unit], later = rows[unit + distance];
    HeldRow<N, K> row{table.dim - N, own, static_cast<float>(table.dim)};
    Visit(Codecs{}, static_cast<int>(format), [&]<class Codec>(Codec) TBE_LAMBDA {
      int64_t i = terms.bounds[unit];
      const int64_t end = terms.bounds[unit + 1];
      do {
        PrefetchFixed<N * K * sizeof(typename Codec::Stored)>(ahead[i]);
        row.Each([&](int k, int64_t column) TBE_LAMBDA {
          row.grads[k] += terms.weights[i] * Load<Codec, N>(terms.rows[i], column);
        });
      } while (++i < end);
    });
    char* const stored = table.Row(id);
    Visit(Codecs{}, static_cast<int>(table.format), [&]<class Codec>(Codec) TBE_LAMBDA {
      PrefetchFixed<N * K * sizeof(typename Codec::Stored)>(table.Row(later));
      row.Each([&](int k, int64_t column)
                   TBE_LAMBDA { row.weights[k] = Load<Codec, N>(stored, column); });
    });
    row.squares = row.Sum([](auto x) TBE_LAMBDA { return Square(x.grad()); });
    if (!IsFinite(row.squares)) [[unlikely]] {
      if (skipped < 0) skipped = id;
      continue;
    }
    Visit(Rules{}, training.kind, [&]<class Optimizer>(Optimizer) TBE_LAMBDA {
#pragma GCC unroll 2
      for (int s = 0; s < kMaxSlots; ++s) {
        if (!Optimizer::kSlots[s].name) break;
        const int64_t width = Optimizer::kSlots[s].per_row ? 1 : table.dim;
        const auto* const next = reinterpret_cast<char*>(training.slots[s] + later * width);
        row.slots[s] = training.slots[s] + id * width;
        if (Optimizer::kSlots[s].per_row) {
          PrefetchFixed<sizeof(float)>(next);
        } else {
          PrefetchFixed<N * K * sizeof(float)>(next);
          row.last_states[s] = Read<Floats<N>>(row.slots[s] + row.last);
        }
      }
      Read<Optimizer>(&step.settings).Update(row);
    });
    Visit(Codecs{}, static_cast<int>(table.format), [&]<class Codec>(Codec) TBE_LAMBDA {
      const Rounding rounding(training.stochastic_rounding, step.noise_stream,
                              training.NoiseKey(id));
      row.Each([&](int k, int64_t column) TBE_LAMBDA {
        Store<Codec, N>(stored, column, rounding.Apply<Codec, N>(row.weights[k], column));
      });
    });
  }
  return skipped;
}

SumAndUpdateFn SelectSumAndUpdate(const Table& table, Format terms, int optimizer) {
  return WithBlock<false>(table.dim, [&]<int N, int K>(Int<N>, Int<K>) -> SumAndUpdateFn {
    if (table.dim > N * K) return nullptr;
    // In short float32 rows, the branches would be a tenth of the work.
    if constexpr (K <= 8) {
      if (table.format == Format::kFloat32 && terms == Format::kFloat32) {
        return Visit(Optimizers{}, optimizer, []<class Optimizer>(Optimizer) -> SumAndUpdateFn {
          return SumAndUpdate<N, K, TypeList<Float32>, TypeList<Optimizer>>;
        });
      }
    }
    return SumAndUpdate<N, K, FloatCodecs, Optimizers>;
  });
}

}  // namespace
}  // namespace tbe::cpu
