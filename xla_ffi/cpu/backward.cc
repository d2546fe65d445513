// The calls that consume summed row gradients. Each is one sink for RowSums.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/row_sums.h"

namespace tbe::cpu {

FaultKey Execute(const DenseGradCall& call, const Threads& threads) {
  for (const Table& table : call.tables) Zero(table.data, table.rows * table.row_bytes, threads);
  const RowGroups groups(call, Call::Tables::kWithData, threads);
  RowSums sums(call, groups);
  sums.Drain([&](int64_t task, RowGradients gradients) {
    ActiveKernels().store_rows(call.tables[sums.tasks()[task].table], gradients);
  });
  return groups.fault();
}

FaultKey Execute(const NormCall& call, const Threads& threads) {
  const RowGroups groups(call, Call::Tables::kAll, threads);
  RowSums sums(call, groups);
  std::vector<double> squares(sums.tasks().size());
  sums.Drain([&](int64_t task, RowGradients gradients) {
    squares[task] += ActiveKernels().squares(gradients, call.tables[sums.tasks()[task].table].dim);
  });
  const double total = std::accumulate(squares.begin(), squares.end(), 0.0);
  *call.norm = groups.fault() == kNoFault ? static_cast<float>(std::sqrt(total)) : NotANumber();
  return groups.fault();
}

FaultKey Execute(const CompactCall& call, const Threads& threads) {
  const RowGroups groups(call, Call::Tables::kAll, threads);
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
    call.rows[0].ids[0] = kSpoilt;
    return fault;
  }
  sums.Drain([&](int64_t task, RowGradients gradients) {
    const CompactRows& out = call.rows[tasks[task].table];
    const int64_t dim = call.tables[tasks[task].table].dim;
    std::copy_n(gradients.rows, gradients.count, out.ids + places[task]);
    std::copy_n(gradients.values, gradients.count * dim, out.values + places[task] * dim);
    places[task] += gradients.count;
  });
  return kNoFault;
}

FaultKey Execute(const UpdateCall& call, const Threads& threads) {
  const int32_t count = *call.count;
  *call.next_count = count;
  const RowGroups groups(call, Call::Tables::kWithData, threads);
  FirstFault fault;
  fault.Add(groups.fault());
  for (int i = 0; i < call.settings_count; ++i) fault.Add(CheckSettings(call.settings[i], i));
  if (fault.key() != kNoFault) return fault.key();

  std::vector<Step> steps(call.tables.size());
  std::vector<UpdateFn> updates(call.tables.size());
  for (size_t t = 0; t < steps.size(); ++t) {
    if (groups.entries(t).empty()) continue;
    const Table& table = call.tables[t];
    const Training& training = call.training[t];
    steps[t] = MakeStep(training, static_cast<int>(t), call.settings, count);
    updates[t] = ActiveKernels().select_update(table.format, training.kind);
    AdviseReused(table.data, table.rows * table.row_bytes);
    for (int s = 0; s < kMaxSlots; ++s) {
      AdviseReused(training.slots[s], table.rows * training.slot_widths[s] * sizeof(float));
    }
  }
  RowSums sums(call, groups);
  sums.Drain([&](int64_t task, RowGradients gradients) {
    const size_t t = sums.tasks()[task].table;
    const int64_t skipped = updates[t](call.tables[t], call.training[t], steps[t], gradients);
    if (skipped >= 0) fault.Add(MakeFault(FaultKind::kGradient, t, skipped));
  });
  *call.next_count = NextCount(count);
  return fault.key();
}

}  // namespace tbe::cpu
