// The optimizer step: a sink for Drain that runs the maths of xla_ffi/common/optimizers.h.
#include "cuda/ops.h"
#include "cuda/row_sums.cuh"
#include "cuda/steps.cuh"

namespace tbe::gpu {
namespace {

// The `Row` of optimizers.h. It loads V elements at a time and shows them to the optimizer one by
// one. The compiler drops the loads and stores that an optimizer does not use.
template <class Codec, class Optimizer, int V>
class Row {
 public:
  __device__ __forceinline__ Row(const RowGradient<V>& gradient, float squares, const Table& table,
                                 const Training& training, uint64_t noise_stream)
      : gradient_(gradient),
        squares_(squares),
        weights_(table.Row(gradient.row)),
        slots_{training.SlotRow(0, gradient.row), training.SlotRow(1, gradient.row)},
        rounding_(training.stochastic_rounding, noise_stream, gradient.row) {}

  __device__ float dim() const { return static_cast<float>(gradient_.dim); }
  __device__ float grad_squares() const { return squares_; }

  // One member reads and writes per-row state, so none can see another's new value.
  __device__ __forceinline__ float state(int slot) const {
    return gradient_.team.FromFirst(gradient_.team.member() == 0 ? *slots_[slot] : 0.0f);
  }
  __device__ __forceinline__ void set_state(int slot, float value) {
    if (gradient_.team.member() == 0) *slots_[slot] = value;
  }

  template <class Fn>
  __device__ __forceinline__ float Sum(Fn&& fn) {
    float sum = 0.0f;
    gradient_.EachColumn([&](int column) {
      const Fragment<float, V> x = Apply(column, fn);
#pragma unroll
      for (int v = 0; v < V; ++v) sum += x[v];
    });
    return gradient_.team.Sum(sum);
  }

  template <class Fn>
  __device__ __forceinline__ void Write(Fn&& fn) {
    gradient_.EachColumn([&](int column) {
      Fragment<float, V> x = Apply(column, fn);
#pragma unroll
      for (int v = 0; v < V; ++v) x[v] = rounding_.template Apply<Codec, 1>(x[v], column + v);
      StoreFragment<Codec>(weights_, column, x);
    });
  }

 private:
  static constexpr bool kWide0 =
      Optimizer::kSlots[0].name != nullptr && !Optimizer::kSlots[0].per_row;
  static constexpr bool kWide1 =
      Optimizer::kSlots[1].name != nullptr && !Optimizer::kSlots[1].per_row;

  struct Columns {
    Fragment<float, V> weights, grad, slots[kMaxSlots];
    bool grad_changed, slot_changed[kMaxSlots];
  };

  struct Element {
    Columns& columns;
    int v;

    __device__ __forceinline__ float weight() const { return columns.weights[v]; }
    __device__ __forceinline__ float grad() const { return columns.grad[v]; }
    __device__ __forceinline__ float state(int slot) const { return columns.slots[slot][v]; }
    __device__ __forceinline__ void keep(float x) const {
      columns.grad[v] = x;
      columns.grad_changed = true;
    }
    __device__ __forceinline__ void set_state(int slot, float x) const {
      columns.slots[slot][v] = x;
      columns.slot_changed[slot] = true;
    }
  };

  template <class Fn>
  __device__ __forceinline__ Fragment<float, V> Apply(int column, Fn& fn) {
    Columns columns = {};
    columns.weights = LoadFragment<Codec, V>(weights_, column);
    columns.grad = gradient_.At(column);
    if constexpr (kWide0) columns.slots[0] = LoadFragment<Float32, V>(slots_[0], column);
    if constexpr (kWide1) columns.slots[1] = LoadFragment<Float32, V>(slots_[1], column);
    Fragment<float, V> results;
#pragma unroll
    for (int v = 0; v < V; ++v) results[v] = fn(Element{columns, v});
    if (columns.grad_changed) StoreFragment<Float32>(gradient_.values, column, columns.grad);
#pragma unroll
    for (int s = 0; s < kMaxSlots; ++s) {
      if (columns.slot_changed[s]) StoreFragment<Float32>(slots_[s], column, columns.slots[s]);
    }
    return results;
  }

  const RowGradient<V>& gradient_;
  const float squares_;
  char* const weights_;
  float* const slots_[kMaxSlots];
  const Rounding rounding_;
};

// The optimizer and the row format are chosen at run time, row by row. The branches are uniform
// across a warp, and one kernel then serves every mix of tables.
struct UpdateSink {
  Scope scope;
  const Training* training;
  const Step* steps;

  __device__ bool Aligned(int t) const {
    return IsAligned(scope.layout.tables[t].data, 16) && IsAligned(training[t].slots[0], 16) &&
           IsAligned(training[t].slots[1], 16);
  }

  // The row and its state travel while its gradient is summed.
  template <int V>
  __device__ __forceinline__ void Prefetch(const RowGradient<V>& gradient) const {
    const Table& table = scope.layout.tables[gradient.table];
    const Training& how = training[gradient.table];
    gradient.EachColumn([&](int column) {
      gpu::Prefetch(table.Row(gradient.row) + column * ElementBytes(table.format));
#pragma unroll
      for (int s = 0; s < kMaxSlots; ++s) {
        if (column < how.slot_widths[s]) gpu::Prefetch(how.SlotRow(s, gradient.row) + column);
      }
    });
  }

  template <int V>
  __device__ __forceinline__ void Take(const RowGradient<V>& gradient) const {
    const float squares = gradient.Squares();
    if (!IsFinite(squares)) {
      if (gradient.team.member() == 0)
        scope.Report(MakeFault(FaultKind::kGradient, gradient.table, gradient.row));
      return;
    }
    const Table& table = scope.layout.tables[gradient.table];
    const Training& how = training[gradient.table];
    const Step step = steps[gradient.table];
    VisitFormat(table.format, [&](auto codec) {
      Visit(Optimizers{}, how.kind, [&](auto kind) {
        using Optimizer = decltype(kind);
        Row<decltype(codec), Optimizer, V> row(gradient, squares, table, how, step.noise_stream);
        Read<Optimizer>(&step.settings).Update(row);
      });
    });
  }
};

}  // namespace

void Execute(const UpdateCall& call, const Device& device) {
  const auto [sums, training] = BeginBackward(device, call, Call::Tables::kWithData, call.training);
  const Step* const steps = PrepareSteps(device, call, sums.scope, training);
  Drain(device, call, sums, UpdateSink{sums.scope, training, steps});
  Finish(device, call, sums.scope);
}

}  // namespace tbe::gpu
