// The second half of every backward pass: each distinct row's summed gradient, handed to a sink.
#pragma once

#include <span>
#include <vector>

#include "xla_ffi/cpu/row_groups.h"

namespace tbe::cpu {

// A row with more entries than fit one task is summed in chunks, by any threads, and the chunks
// are then added in order. Chunks count from the row's first entry and their length depends only
// on the dim, so a row's sum never depends on the threads or on the other rows.
class RowSums {
 public:
  // Whole rows of one table. Tasks are ordered by table and row.
  struct Task {
    size_t table;
    std::span<const Entry> entries;
    int64_t chunks = 0;  // If not 0, the task is one hot row,
    int64_t sums = 0;    // and its chunks' sums start here in the scratch space.

    int64_t CountRows() const;
  };

  RowSums(const Call& call, const RowGroups& groups);

  const std::vector<Task>& tasks() const { return tasks_; }

  // open(task number) returns that task's sink, which has Prefetch(row) and Take(row, gradient).
  // Take comes once for each row, in order, and may overwrite the gradient.
  template <class Open>
  void Drain(Open&& open) {
    SumChunks();
    groups_.threads().Run(tasks_.size(), [&](int64_t i) {
      auto sink = open(i);
      const Task& task = tasks_[i];
      if (task.chunks > 0) return sink.Take(task.entries[0].row, AddChunks(task));
      const int dim = call_.tables[task.table].dim;
      const SumFn sum = SumFor(dim);
      std::vector<float> storage(dim + kCacheLine / sizeof(float));
      float* const gradient =
          storage.data() +
          (-reinterpret_cast<uintptr_t>(storage.data()) % kCacheLine) / sizeof(float);
      const Entry* const end = task.entries.data() + task.entries.size();
      const Entry* ahead = task.entries.data();
      const auto prefetch_next_row = [&] {
        if (ahead == end) return;
        sink.Prefetch(ahead->row);
        ahead = RowEnd(ahead, end);
      };
      for (int64_t n = PrefetchDistance(dim * sizeof(float)); n > 0; --n) prefetch_next_row();
      for (const Entry *at = task.entries.data(), *next; at < end; at = next) {
        prefetch_next_row();
        next = RowEnd(at, end);
        sum(call_.batches.data(), at, next, end, dim, gradient);
        sink.Take(at->row, gradient);
      }
    });
  }

 private:
  struct Chunk {
    std::span<const Entry> entries;
    int dim;
    int64_t sum;
  };

  static const Entry* RowEnd(const Entry* at, const Entry* end) {
    const uint32_t row = at->row;
    while (++at < end && at->row == row) {
    }
    return at;
  }

  void PlanTable(size_t table);
  SumFn SumFor(int dim) const;
  void SumChunks();
  float* AddChunks(const Task& task);

  const Call& call_;
  const RowGroups& groups_;
  const bool any_max_;
  std::vector<Task> tasks_;
  std::vector<Chunk> chunks_;
  std::vector<float> chunk_sums_;
};

}  // namespace tbe::cpu
