// Kernels that work on one distinct row: summing its gradient, and updating it.
#pragma once

#include "xla_ffi/common/optimizers.h"
#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/simd/columns.h"

namespace tbe::cpu {
namespace {

template <class Codec>
TBE_INLINE const typename Codec::Stored* CotangentOf(const Batch* batches, const Entry& entry) {
  return reinterpret_cast<const typename Codec::Stored*>(batches[entry.batch()].values) +
         entry.value_index();
}

template <class Codec, int N, int K>
void Sum(const Batch* batches, const Entry* begin, const Entry* end, const Entry* horizon, int dim,
         float* out) {
  constexpr int kDistance = 4;
  const int64_t block_bytes = Min(dim, N * K) * sizeof(typename Codec::Stored);
  for (int column = 0; column < dim; column += N * K) {
    Block<N, K> block(dim, column);
    for (const Entry* entry = begin; entry < end; ++entry) {
      if (horizon - entry > kDistance) {
        Prefetch(reinterpret_cast<uintptr_t>(CotangentOf<Codec>(batches, entry[kDistance]) +
                                             block.start()),
                 block_bytes);
      }
      block.template Add<Codec>(CotangentOf<Codec>(batches, *entry), entry->scale);
    }
    block.Store(out, Format::kFloat32, 1.0f);
  }
}

// As Sum, where some batches are max-pooled: their ids get only the columns that they won.
template <class Codec>
void SumWithWinners(const Batch* batches, const Entry* begin, const Entry* end, const Entry*,
                    int dim, float* out) {
  memset(out, 0, dim * sizeof(float));
  for (const Entry* at = begin; at < end; ++at) {
    const Entry entry = *at;
    const auto* cotangent = CotangentOf<Codec>(batches, entry);
    const int32_t* winners = batches[entry.batch()].winners;
    EachSlice(dim, [&](auto n, int column) TBE_LAMBDA {
      Floats<n> x = Load<Codec, n>(cotangent, column);
      if (winners) {
        x = Read<Ints<n>>(winners + entry.value_index() + column) == entry.place ? x : Floats<n>{};
      } else {
        x *= entry.scale;
      }
      Write(out + column, Read<Floats<n>>(out + column) + x);
    });
  }
}

SumFn SelectSum(Format cotangent, int dim, bool any_max) {
  return VisitFormat(cotangent, [&]<class Codec>(Codec) -> SumFn {
    if (any_max) return SumWithWinners<Codec>;
    return WithBlock(dim, [](auto n, auto k) -> SumFn { return Sum<Codec, n, k>; });
  });
}

float Squares(const float* values, int dim) {
  return SumSlices(
      dim, [&](auto n, int column) TBE_LAMBDA { return Square(Read<Floats<n>>(values + column)); });
}

void Encode(const float* values, int dim, Format format, void* out) {
  VisitFormat(format, [&]<class Codec>(Codec) {
    EachSlice(dim, [&](auto n, int column) TBE_LAMBDA {
      Store<Codec, n>(out, column, Read<Floats<n>>(values + column));
    });
  });
}

// The `Row` of optimizers.h.
template <class Codec>
class Row {
 public:
  TBE_INLINE Row(const Table& table, const Training& training, const Step& step, int64_t row,
                 float* grad)
      : memory_{table.Row(row), grad, {training.SlotRow(0, row), training.SlotRow(1, row)}},
        dim_(table.dim),
        rounding_(training.stochastic_rounding, step.noise_stream, row),
        grad_squares_(Sum([](auto x) TBE_LAMBDA { return Square(x.grad()); })) {}

  TBE_INLINE float dim() const { return static_cast<float>(dim_); }
  TBE_INLINE float grad_squares() const { return grad_squares_; }
  TBE_INLINE float state(int slot) const { return *memory_.slots[slot]; }
  TBE_INLINE void set_state(int slot, float value) { *memory_.slots[slot] = value; }

  template <class Fn>
  TBE_INLINE float Sum(Fn&& fn) {
    return SumSlices(dim_,
                     [&](auto n, int column) TBE_LAMBDA { return fn(Slice<n>{memory_, column}); });
  }

  template <class Fn>
  TBE_INLINE void Write(Fn&& fn) {
    EachSlice(dim_, [&](auto n, int column) TBE_LAMBDA {
      const Floats<n> weight = fn(Slice<n>{memory_, column});
      Store<Codec, n>(memory_.weights, column, rounding_.Apply<Codec, n>(weight, column));
    });
  }

 private:
  struct Memory {
    void* weights;
    float* grad;
    float* slots[kMaxSlots];
  };

  template <int N>
  struct Slice {
    const Memory& memory;
    int64_t column;

    TBE_INLINE Floats<N> weight() const { return Load<Codec, N>(memory.weights, column); }
    TBE_INLINE Floats<N> grad() const { return Read<Floats<N>>(memory.grad + column); }
    TBE_INLINE void keep(Floats<N> x) const { tbe::Write(memory.grad + column, x); }
    TBE_INLINE Floats<N> state(int slot) const {
      return Read<Floats<N>>(memory.slots[slot] + column);
    }
    TBE_INLINE void set_state(int slot, Floats<N> x) const {
      tbe::Write(memory.slots[slot] + column, x);
    }
  };

  const Memory memory_;
  const int dim_;
  const Rounding rounding_;
  const float grad_squares_;
};

template <class Codec, class Optimizer>
bool Update(const Table& table, const Training& training, const Step& step, int64_t index,
            float* grad) {
  Row<Codec> row(table, training, step, index, grad);
  if (!IsFinite(row.grad_squares())) return false;
  Read<Optimizer>(&step.settings).Update(row);
  return true;
}

UpdateFn SelectUpdate(Format table, int optimizer) {
  return VisitFormat(table, [&]<class Codec>(Codec) {
    return Visit(Optimizers{}, optimizer,
                 []<class Optimizer>(Optimizer) -> UpdateFn { return Update<Codec, Optimizer>; });
  });
}

}  // namespace
}  // namespace tbe::cpu
