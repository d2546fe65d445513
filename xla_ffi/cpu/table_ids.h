// The ids that a backward pass reads from one table, and how they become sorted entries.
#pragma once

#include <span>
#include <vector>

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/pieces.h"
#include "xla_ffi/cpu/threads.h"

namespace tbe::cpu {

// The first of a piece's ids that is an error.
FaultKey CheckIds(const Piece& piece);

// Ascending by row; one row's entries are in the order of batch and position.
struct SortedIds {
  std::span<Entry> entries;
  Sources sources;

  SortedIds Only(std::span<Entry> some) const { return {some, sources}; }
};

class TableIds {
 public:
  // All the pieces that read one table, in order.
  TableIds(const Call& call, std::span<const Piece> pieces);

  int32_t table() const { return pieces_[0].feature->table; }
  int64_t count() const { return count_; }  // With padding.

  // The sizes of the two rooms that Sort takes.
  int64_t list_bytes() const { return spare_bytes() + sources_ * sizeof(Source); }
  int64_t spare_bytes() const { return count_ * sizeof(Entry); }
  int64_t scratch_bytes() const { return list_bytes() + spare_bytes(); }

  // The result is in `lists`, or, if `spare_stays`, partly in `spare`. It does not depend on the
  // threads.
  SortedIds Sort(char* lists, char* spare, bool spare_stays, const Threads& threads) const;

 private:
  std::span<const Piece> pieces_;
  int64_t count_ = 0, sources_ = 0;
};

}  // namespace tbe::cpu
