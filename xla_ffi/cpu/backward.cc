// The calls that consume summed row gradients. Each is one sink for RowSums.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/row_groups.h"

namespace tbe::cpu {
namespace {

// Adds the tables' distinct rows to `counts`, and writes those of the tables that have room.
void Compact(const CompactCall& call, RowSums& sums, std::vector<int64_t>& counts) {
  const auto& tasks = sums.tasks();
  std::vector<int64_t> places(tasks.size());
  sums.threads().Run(tasks.size(), [&](int64_t i) { places[i] = tasks[i].CountRows(); });
  for (size_t i = 0; i < tasks.size(); ++i)
    counts[tasks[i].table] += std::exchange(places[i], counts[tasks[i].table]);
  sums.Drain([&](int64_t task, const RowTerms& terms) {
    const int32_t t = tasks[task].table;
    const CompactRows& out = call.rows[t];
    if (counts[t] > out.capacity) return;
    const int64_t dim = call.tables[t].dim;
    terms.Sum([&](RowGradients gradients) {
      std::copy_n(gradients.rows, gradients.count, out.ids + places[task]);
      std::copy_n(gradients.values, gradients.count * dim, out.values + places[task] * dim);
      places[task] += gradients.count;
    });
  });
}

}  // namespace

FaultKey Execute(const DenseGradCall& call, const Threads& threads) {
  for (const Table& table : call.tables) Zero(table.data, table.rows * table.row_bytes, threads);
  const RowGroups groups(call, Call::Tables::kWithData, threads);
  groups.Each([&](RowSums& sums) {
    sums.Drain([&](int64_t task, const RowTerms& terms) {
      const Table& table = call.tables[sums.tasks()[task].table];
      terms.Sum([&](RowGradients gradients) { ActiveKernels().store_rows(table, gradients); });
    });
  });
  return groups.fault();
}

FaultKey Execute(const NormCall& call, const Threads& threads) {
  const RowGroups groups(call, Call::Tables::kAll, threads);
  std::vector<double> of_tables(call.tables.size());
  groups.Each([&](RowSums& sums) {
    const auto& tasks = sums.tasks();
    std::vector<double> squares(tasks.size());
    sums.Drain([&](int64_t task, const RowTerms& terms) {
      const int dim = call.tables[tasks[task].table].dim;
      terms.Sum([&](RowGradients gradients) {
        squares[task] += ActiveKernels().squares(gradients, dim);
      });
    });
    for (size_t i = 0; i < tasks.size(); ++i) of_tables[tasks[i].table] += squares[i];
  });
  const double total = std::accumulate(of_tables.begin(), of_tables.end(), 0.0);
  *call.norm = groups.fault() == kNoFault ? static_cast<float>(std::sqrt(total)) : NotANumber();
  return groups.fault();
}

FaultKey Execute(const CompactCall& call, const Threads& threads) {
  AdviseFresh(call.rows[0].values, call.value_count * sizeof(float));
  const RowGroups groups(call, Call::Tables::kAll, threads);
  std::vector<int64_t> counts(call.tables.size());
  groups.Each([&](RowSums& sums) { Compact(call, sums, counts); });
  FaultKey fault = groups.fault();
  for (size_t t = 0; t < counts.size(); ++t) {
    if (counts[t] > call.rows[t].capacity)
      fault = Min(fault, MakeFault(FaultKind::kOverflow, t, counts[t]));
  }
  for (size_t t = 0; t < counts.size(); ++t) {
    const auto [ids, values, capacity] = call.rows[t];
    const int64_t used = fault == kNoFault ? counts[t] : 0, dim = call.tables[t].dim;
    std::fill(ids + used, ids + capacity, kPaddingId);
    Zero(values + used * dim, (capacity - used) * dim * sizeof(float), threads);
  }
  if (fault != kNoFault) call.rows[0].ids[0] = kSpoilt;
  return fault;
}

FaultKey Execute(const UpdateCall& call, const Threads& threads, const Stepped& stepped) {
  const int32_t count = *call.count;
  *call.next_count = count;
  const RowGroups groups(call, Call::Tables::kWithData, threads);
  FirstFault fault;
  fault.Add(groups.fault());
  for (int i = 0; i < call.settings_count; ++i) fault.Add(CheckSettings(call.settings[i], i));
  if (fault.key() != kNoFault) return fault.key();

  std::vector<Step> steps(call.tables.size());
  for (const TableIds& ids : groups.tables()) {
    const int32_t t = ids.table();
    const Table& table = call.tables[t];
    const Training& training = call.training[t];
    steps[t] = MakeStep(training, t, call.settings, count);
    AdviseReused(table.data, table.rows * table.row_bytes);
    for (int s = 0; s < kMaxSlots; ++s) {
      AdviseReused(training.slots[s], table.rows * training.slot_widths[s] * sizeof(float));
    }
  }
  groups.Each([&](RowSums& sums) {
    sums.Drain([&](int64_t task, const RowTerms& terms) {
      const int32_t t = sums.tasks()[task].table;
      const int64_t skipped = terms.Update(call.tables[t], call.training[t], steps[t]);
      if (skipped >= 0) fault.Add(MakeFault(FaultKind::kGradient, t, skipped));
      if (stepped) stepped(t, terms.uses());
    });
  });
  *call.next_count = NextCount(count);
  return fault.key();
}

}  // namespace tbe::cpu
