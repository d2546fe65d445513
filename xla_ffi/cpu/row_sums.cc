#include "xla_ffi/cpu/row_sums.h"

#include <algorithm>

namespace tbe::cpu {

int64_t RowSums::Task::CountRows() const {
  if (chunks > 0) return 1;
  int64_t rows = 1;
  for (size_t i = 1; i < entries.size(); ++i) rows += entries[i].row != entries[i - 1].row;
  return rows;
}

RowSums::RowSums(const Call& call, const RowGroups& groups)
    : call_(call), groups_(groups), any_max_(std::ranges::any_of(call.batches, [](const Batch& b) {
        return b.pooling == Pooling::kMax;
      })) {
  for (size_t t = 0; t < call.tables.size(); ++t) PlanTable(t);
}

void RowSums::PlanTable(size_t table) {
  const int dim = call_.tables[table].dim;
  const int64_t chunk = std::clamp((1 << 17) / dim, 32, 1024);
  const std::span<const Entry> entries = groups_.entries(table);
  for (auto at = entries.begin(); at < entries.end();) {
    // A row longer than a chunk cannot hide between two cuts.
    const uint32_t row = at[std::min<int64_t>(chunk, entries.end() - at) - 1].row;
    const auto [first, last] = std::ranges::equal_range(at, entries.end(), row, {}, &Entry::row);
    if (last - first <= chunk) {
      tasks_.push_back({table, {at, last}});
    } else {
      if (at < first) tasks_.push_back({table, {at, first}});
      Task hot{table, {first, last}, 0, static_cast<int64_t>(chunk_sums_.size())};
      for (int64_t i = 0; i < last - first; i += chunk, ++hot.chunks) {
        chunks_.push_back({hot.entries.subspan(i, std::min(chunk, last - first - i)), dim,
                           hot.sums + hot.chunks * dim});
      }
      chunk_sums_.resize(hot.sums + hot.chunks * dim);
      tasks_.push_back(hot);
    }
    at = last;
  }
}

SumFn RowSums::SumFor(int dim) const {
  return ActiveKernels().select_sum(call_.batches[0].format, dim, any_max_);
}

void RowSums::SumChunks() {
  groups_.threads().Run(chunks_.size(), [&](int64_t i) {
    const auto& [entries, dim, sum] = chunks_[i];
    const Entry* const end = entries.data() + entries.size();
    SumFor(dim)(call_.batches.data(), entries.data(), end, end, dim, &chunk_sums_[sum]);
  });
}

float* RowSums::AddChunks(const Task& task) {
  const int dim = call_.tables[task.table].dim;
  float* const total = &chunk_sums_[task.sums];
  for (int64_t c = 1; c < task.chunks; ++c) {
    for (int d = 0; d < dim; ++d) total[d] += total[c * dim + d];
  }
  return total;
}

}  // namespace tbe::cpu
