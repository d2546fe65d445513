#include "xla_ffi/cpu/row_terms.h"

#include <algorithm>

namespace tbe::cpu {
namespace {

constexpr int64_t kGroupBytes = 4096;  // Of sums, which should stay in the first-level cache.

}  // namespace

RowTerms::RowTerms(const Call& call, const SortedIds& ids, int dim)
    : format_(call.batches[0].format),
      storage_(ids.entries.size(), ids.entries.size()),
      rows_(ids.entries.size() + kLookAhead) {
  const Kernels& kernels = ActiveKernels();
  const Entry* const entries = ids.entries.data();
  const int64_t count = std::ssize(ids.entries);
  Prefetch(entries, ids.entries.size_bytes());
  const int64_t rows = kernels.list_runs(entries, count, &rows_[0], storage_.bounds);
  storage_.bounds[rows] = static_cast<int32_t>(count);
  RepeatLast(rows);
  if (call.any_winners) {
    contest_ = {call.batches.data(), ids.sources.listed, entries, count};
    strip_ = {.bounds = storage_.bounds, .units = rows, .dim = dim};
  } else {
    kernels.list_terms(entries, count, ids.sources, storage_.rows, storage_.weights);
    strip_ = storage_.Finish(rows, dim, {.weights = ids.sources.listed != nullptr});
  }
}

RowTerms::RowTerms(std::span<const Entry> entries, const float* parts, int64_t count, int dim)
    : format_(Format::kFloat32),
      storage_(count, 1),
      rows_(1 + kLookAhead),
      summed_bounds_{0, static_cast<int32_t>(entries.size())},
      entry_bounds_(summed_bounds_) {
  for (int64_t i = 0; i < count; ++i)
    storage_.rows[i] = reinterpret_cast<const char*>(parts + i * dim);
  rows_[0] = entries[0].row;
  storage_.bounds[0] = 0;
  storage_.bounds[1] = static_cast<int32_t>(count);
  RepeatLast(1);
  strip_ = storage_.Finish(1, dim, {});
}

void RowTerms::RepeatLast(int64_t rows) { std::fill_n(&rows_[rows], kLookAhead, rows_[rows - 1]); }

void RowTerms::Sum(const std::function<void(RowGradients)>& take) const {
  const Kernels& kernels = ActiveKernels();
  const int dim = strip_.dim;
  if (!contest_) storage_.PrefetchFirst(strip_.bounds[strip_.units], dim * ElementBytes(format_));
  const int64_t most = std::clamp<int64_t>(kGroupBytes / (dim * sizeof(float)), 1, strip_.units);
  const Array<float> sums(most * dim);
  const PoolFn pool = kernels.select_pool(format_, dim);
  Strip group = strip_;
  for (int64_t first = 0; first < strip_.units; first += most, group.bounds += group.units) {
    group.units = std::min(most, strip_.units - first);
    if (contest_) {
      kernels.sum_winners(*contest_, group, &sums[0]);
    } else {
      pool(group, {reinterpret_cast<char*>(&sums[0]), dim, Format::kFloat32});
    }
    take({&rows_[first], group.units, &sums[0], first == 0});
  }
}

int64_t RowTerms::Update(const Table& table, const Training& training, const Step& step) const {
  const Kernels& kernels = ActiveKernels();
  const SumAndUpdateFn both = kernels.select_sum_and_update(table, format_, training.kind);
  if (both && !contest_) return both(table, training, step, &rows_[0], strip_, format_);
  const UpdateFn update = kernels.select_update(table.format, training.kind);
  int64_t first_skipped = -1;
  Sum([&](RowGradients gradients) {
    const int64_t skipped = update(table, training, step, gradients);
    if (first_skipped < 0) first_skipped = skipped;
  });
  return first_skipped;
}

}  // namespace tbe::cpu
