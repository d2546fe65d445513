// The second half of every backward pass: each distinct row's summed gradient, handed to a sink.
#pragma once

#include <functional>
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

  // Calls sink(task number, gradients) until it has had every row. One task's calls are in order.
  using Sink = std::function<void(int64_t, RowGradients)>;
  void Drain(const Sink& sink);

 private:
  struct Chunk {
    std::span<const Entry> entries;
    int dim;
    int64_t sum;
  };

  void PlanTable(size_t table);
  // Sums the rows of `entries`, a few at a time, and hands them to take(gradients).
  template <class Take>
  void SumRows(std::span<const Entry> entries, int dim, Take&& take) const;
  float* AddChunks(const Task& task);

  const Call& call_;
  const RowGroups& groups_;
  const bool any_max_;
  std::vector<Task> tasks_;
  std::vector<Chunk> chunks_;
  std::vector<float> chunk_sums_;
};

}  // namespace tbe::cpu
