// The calls that consume summed row gradients. Each is one sink for RowSums.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/row_sums.h"

namespace tbe::cpu {
namespace {

void PrefetchToWrite(const void* data, int64_t bytes) {
  Prefetch<true>(reinterpret_cast<uintptr_t>(data), bytes);
}

struct DenseSink {
  const Table table;
  const Kernels& kernels;

  void Prefetch(int64_t row) const { PrefetchToWrite(table.Row(row), table.row_bytes); }
  void Take(int64_t row, const float* gradient) const {
    kernels.encode(gradient, table.dim, table.format, table.Row(row));
  }
};

struct NormSink {
  const int dim;
  const Kernels& kernels;
  double& result;
  double squares = 0;

  ~NormSink() { result = squares; }
  void Prefetch(int64_t) const {}
  void Take(int64_t, const float* gradient) { squares += kernels.squares(gradient, dim); }
};

struct CompactSink {
  const int dim;
  const CompactRows rows;
  int64_t next;

  void Prefetch(int64_t) const {}
  void Take(int64_t row, const float* gradient) {
    rows.ids[next] = static_cast<int32_t>(row);
    std::copy_n(gradient, dim, rows.values + next++ * dim);
  }
};

struct UpdateSink {
  const size_t index;
  const Table table;
  const Training training;
  const Step step;
  const UpdateFn update;
  FirstFault& fault;

  void Prefetch(int64_t row) const {
    PrefetchToWrite(table.Row(row), table.row_bytes);
    for (int s = 0; s < kMaxSlots && training.slots[s]; ++s) {
      PrefetchToWrite(training.SlotRow(s, row), training.slot_widths[s] * sizeof(float));
    }
  }
  void Take(int64_t row, float* gradient) const {
    if (!update(table, training, step, row, gradient)) [[unlikely]] {
      fault.Add(MakeFault(FaultKind::kGradient, index, row));
    }
  }
};

}  // namespace

FaultKey Execute(const DenseGradCall& call, const Threads& threads) {
  for (const Table& table : call.tables) Zero(table.data, table.rows * table.row_bytes, threads);
  const RowGroups groups(call, RowGroups::Tables::kWithData, threads);
  RowSums sums(call, groups);
  sums.Drain([&](int64_t task) {
    return DenseSink{call.tables[sums.tasks()[task].table], ActiveKernels()};
  });
  return groups.fault();
}

FaultKey Execute(const NormCall& call, const Threads& threads) {
  const RowGroups groups(call, RowGroups::Tables::kAll, threads);
  RowSums sums(call, groups);
  std::vector<double> squares(sums.tasks().size());
  sums.Drain([&](int64_t task) {
    return NormSink{call.tables[sums.tasks()[task].table].dim, ActiveKernels(), squares[task]};
  });
  const double total = std::accumulate(squares.begin(), squares.end(), 0.0);
  *call.norm = groups.fault() == kNoFault ? static_cast<float>(std::sqrt(total)) : NotANumber();
  return groups.fault();
}

FaultKey Execute(const CompactCall& call, const Threads& threads) {
  const RowGroups groups(call, RowGroups::Tables::kAll, threads);
  RowSums sums(call, groups);
  const auto& tasks = sums.tasks();
  std::vector<int64_t> places(tasks.size()), counts(call.tables.size());
  groups.threads().Run(tasks.size(), [&](int64_t i) { places[i] = tasks[i].CountRows(); });
  for (size_t i = 0; i < tasks.size(); ++i) {
    counts[tasks[i].table] += std::exchange(places[i], counts[tasks[i].table]);
  }
  FaultKey fault = groups.fault();
  for (size_t t = 0; t < counts.size(); ++t) {
    if (counts[t] > call.rows[t].capacity)
      fault = Min(fault, MakeFault(FaultKind::kOverflow, t, counts[t]));
  }
  AdviseFresh(call.rows[0].values, call.value_count * sizeof(float));
  for (size_t t = 0; t < counts.size(); ++t) {
    const auto [ids, values, capacity] = call.rows[t];
    const int64_t used = fault == kNoFault ? counts[t] : 0, dim = call.tables[t].dim;
    std::fill(ids + used, ids + capacity, kPaddingId);
    Zero(values + used * dim, (capacity - used) * dim * sizeof(float), threads);
  }
  if (fault != kNoFault) {
    call.rows[0].ids[0] = kSpoiltId;
    return fault;
  }
  sums.Drain([&](int64_t task) {
    const size_t t = tasks[task].table;
    return CompactSink{call.tables[t].dim, call.rows[t], places[task]};
  });
  return kNoFault;
}

FaultKey Execute(const UpdateCall& call, const Threads& threads) {
  const int32_t count = *call.count;
  *call.next_count = count;
  const RowGroups groups(call, RowGroups::Tables::kWithData, threads);
  FirstFault fault;
  fault.Add(groups.fault());
  for (int i = 0; i < call.settings_count; ++i) fault.Add(CheckSettings(call.settings[i], i));
  if (fault.key() != kNoFault) return fault.key();

  std::vector<Step> steps(call.tables.size());
  for (size_t t = 0; t < steps.size(); ++t) {
    if (groups.entries(t).empty()) continue;
    const Table& table = call.tables[t];
    const Training& training = call.training[t];
    steps[t] = MakeStep(training, static_cast<int>(t), call.settings, count);
    AdviseReused(table.data, table.rows * table.row_bytes);
    for (int s = 0; s < kMaxSlots; ++s) {
      AdviseReused(training.slots[s], table.rows * training.slot_widths[s] * sizeof(float));
    }
  }
  RowSums sums(call, groups);
  sums.Drain([&](int64_t task) {
    const size_t t = sums.tasks()[task].table;
    const UpdateFn update =
        ActiveKernels().select_update(call.tables[t].format, call.training[t].kind);
    return UpdateSink{t, call.tables[t], call.training[t], steps[t], update, fault};
  });
  *call.next_count = NextCount(count);
  return fault.key();
}

}  // namespace tbe::cpu
