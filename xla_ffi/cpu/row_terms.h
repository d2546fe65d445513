// The cotangent rows that add up to the gradients of some of a table's rows.
#pragma once

#include <functional>
#include <optional>

#include "xla_ffi/cpu/strips.h"
#include "xla_ffi/cpu/table_ids.h"

namespace tbe::cpu {

class RowTerms {
 public:
  RowTerms(const Call& call, const SortedIds& ids, int dim);

  // Of one row, whose entries have been summed into parts[count, dim].
  RowTerms(std::span<const Entry> entries, const float* parts, int64_t count, int dim);

  RowUses uses() const { return {&rows_[0], entry_bounds_, strip_.units}; }

  // Sums the rows a few at a time, in order, and hands them over.
  void Sum(const std::function<void(RowGradients)>& take) const;

  // Steps the rows. Returns the first one that was left alone, or -1.
  int64_t Update(const Table& table, const Training& training, const Step& step) const;

 private:
  void RepeatLast(int64_t rows);

  std::optional<Contest> contest_;  // If it is set, the strip has only its bounds.
  const Format format_;
  const StripStorage storage_;
  const Array<uint32_t> rows_;
  Strip strip_;
  const int32_t summed_bounds_[2] = {};
  const int32_t* const entry_bounds_ = storage_.bounds;
};

}  // namespace tbe::cpu
