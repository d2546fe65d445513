#include "xla_ffi/cpu/row_groups.h"

#include <algorithm>
#include <numeric>

#include "xla_ffi/cpu/sort.h"

namespace tbe::cpu {
namespace {

// Below this many ids a thread, sharing one table's sort costs more than it gains.
constexpr int64_t kIdsPerSortThread = 16384;

// Checks a piece's ids and, unless `out` is null, writes an entry for each. Padding gets the row
// past the table's last, which sorts to the end.
FaultKey Expand(const Piece& piece, Entry* out) {
  const Batch batch = *piece.batch;
  const Table table = *piece.table;
  const Feature feature = *piece.feature;
  for (int64_t unit = piece.begin; unit < piece.end; ++unit) {
    const int64_t begin = batch.UnitStart(unit), end = batch.UnitStart(unit + 1);
    const float scale = UnitScale(batch, table, begin, end);
    Entry entry;
    entry.source = static_cast<uint64_t>(feature.ValueIndex(unit)) << 16 | feature.batch;
    for (int64_t i = begin; i < end; ++i) {
      int64_t id = batch.ids[i];
      if (!table.Holds(id)) [[unlikely]] {
        if (batch.Rejects(id)) return piece.BadId(i);
        id = table.rows;
      }
      if (!out) continue;
      entry.row = static_cast<uint32_t>(id);
      if (batch.pooling == Pooling::kMax) {
        entry.place = static_cast<int32_t>(i - begin);
      } else {
        entry.scale = scale * batch.Weight(i);
      }
      *out++ = entry;
    }
  }
  return kNoFault;
}

}  // namespace

RowGroups::RowGroups(const Call& call, Call::Tables which, const Threads& threads)
    : fault_(CheckOffsets(call)), entries_(call.tables.size()) {
  if (fault_ != kNoFault) return;
  const Work work = CutIntoPieces(call, threads.count());
  threads_ = threads.For(2 * work.bytes);
  const auto wanted = [&](const Piece& piece) { return Call::Includes(which, *piece.table); };

  // Table t's entries are [starts[t], starts[t + 1]), and piece i's come places[i] into those.
  std::vector<int64_t> starts(call.tables.size() + 1), places;
  places.reserve(work.pieces.size());
  for (const Piece& piece : work.pieces) {
    int64_t& count = starts[piece.feature->table + 1];
    places.push_back(count);
    if (wanted(piece)) count += piece.id_count();
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  Entry* const entries = scratch_.emplace(2 * starts.back() * sizeof(Entry)).As<Entry>();

  FirstFault fault;
  threads_.For(starts.back() * 8 * sizeof(Entry)).Run(work.pieces.size(), [&](int64_t i) {
    const Piece& piece = work.pieces[i];
    fault.Add(Expand(piece,
                     wanted(piece) ? entries + starts[piece.feature->table] + places[i] : nullptr));
  });
  fault_ = fault.key();
  if (fault_ == kNoFault) Sort(call, starts);
}

// A table with more than one thread's share of the ids is sorted by all threads together, and the
// others by one thread each. The sort is stable, so the result is the same either way.
void RowGroups::Sort(const Call& call, const std::vector<int64_t>& starts) {
  const int64_t total = starts.back();
  const auto sort = [&](size_t t, const Threads& threads) {
    const int64_t count = starts[t + 1] - starts[t];
    const auto padding = static_cast<uint32_t>(call.tables[t].rows);
    Entry* const unsorted = scratch_->As<Entry>() + starts[t];
    const Entry* const sorted = SortByRow(unsorted, unsorted + total, count, padding, threads);
    entries_[t] = {sorted,
                   std::ranges::lower_bound(sorted, sorted + count, padding, {}, &Entry::row)};
  };
  std::vector<size_t> alone;
  for (size_t t = 0; t < call.tables.size(); ++t) {
    const int64_t count = starts[t + 1] - starts[t];
    const Threads together = threads_.AtMost(count / kIdsPerSortThread);
    if (together.count() > 1 && count * threads_.count() > total) {
      sort(t, together);
    } else if (count > 0) {
      alone.push_back(t);
    }
  }
  threads_.For(total * 16 * sizeof(Entry)).Run(alone.size(), [&](int64_t i) {
    sort(alone[i], Threads());
  });
}

}  // namespace tbe::cpu
