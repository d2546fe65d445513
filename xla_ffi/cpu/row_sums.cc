#include "xla_ffi/cpu/row_sums.h"

#include <algorithm>

namespace tbe::cpu {

int64_t RowSums::Task::CountRows() const {
  if (chunks > 0) return 1;
  int64_t rows = 1;
  for (size_t i = 1; i < ids.entries.size(); ++i)
    rows += ids.entries[i].row != ids.entries[i - 1].row;
  return rows;
}

void RowSums::Add(int32_t table, const SortedIds& ids) {
  const int dim = call_.tables[table].dim;
  const int64_t chunk = std::clamp((1 << 17) / dim, 32, 1024);
  const std::span<Entry> entries = ids.entries;
  const auto part = [&](auto first, auto last) { return ids.Only({first, last}); };
  for (auto at = entries.begin(); at < entries.end();) {
    // A row longer than a chunk cannot hide between two cuts.
    const uint32_t row = at[std::min<int64_t>(chunk, entries.end() - at) - 1].row;
    const auto [first, last] = std::ranges::equal_range(at, entries.end(), row, {}, &Entry::row);
    if (last - first <= chunk) {
      tasks_.push_back({table, part(at, last)});
    } else {
      if (at < first) tasks_.push_back({table, part(at, first)});
      Task hot{table, part(first, last), 0, static_cast<int64_t>(chunk_sums_.size())};
      for (int64_t i = 0; i < last - first; i += chunk, ++hot.chunks) {
        chunks_.push_back({part(first + i, first + std::min(i + chunk, last - first)), dim,
                           hot.sums + hot.chunks * dim});
      }
      chunk_sums_.resize(hot.sums + hot.chunks * dim);
      tasks_.push_back(hot);
    }
    at = last;
  }
}

void RowSums::Drain(const std::function<void(int64_t, const RowTerms&)>& sink) {
  threads_.Run(chunks_.size(), [&](int64_t i) {
    const Chunk& chunk = chunks_[i];
    RowTerms(call_, chunk.ids, chunk.dim).Sum([&](RowGradients sum) {
      std::copy_n(sum.values, chunk.dim, &chunk_sums_[chunk.sum]);
    });
  });
  threads_.Run(tasks_.size(), [&](int64_t i) {
    const Task& task = tasks_[i];
    const int dim = call_.tables[task.table].dim;
    sink(i, task.chunks == 0
                ? RowTerms(call_, task.ids, dim)
                : RowTerms(task.ids.entries, &chunk_sums_[task.sums], task.chunks, dim));
  });
}

}  // namespace tbe::cpu
