#include "xla_ffi/cpu/row_groups.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "xla_ffi/cpu/memory.h"

namespace tbe::cpu {
namespace {

// Below this many ids a thread, sharing one table's sort costs more than it gains.
constexpr int64_t kIdsPerSortThread = 16384;

using Tables = std::span<const TableIds>;

int64_t ScratchBytes(Tables tables) {
  int64_t bytes = 0;
  for (const TableIds& ids : tables) bytes += ids.scratch_bytes();
  return bytes;
}

// Calls fn(i, worker) for each table i, on one thread each. A worker's first table has its number.
template <class Fn>
void ShareTables(size_t tables, const Threads& threads, Fn&& fn) {
  const size_t workers = std::min<size_t>(threads.count(), tables);
  std::atomic<size_t> taken = workers;
  threads.Run(workers, [&](int64_t worker) {
    for (size_t i = worker; i < tables; i = taken++) fn(i, worker);
  });
}

}  // namespace

RowGroups::RowGroups(const Call& call, Call::Tables which, const Threads& threads)
    : call_(call), fault_(CheckOffsets(call)) {
  if (fault_ != kNoFault) return;
  work_ = CutIntoPieces(call, threads.count());
  threads_ = threads.For(work_.bytes);  // As the lookup did, which left the rows in their caches.
  std::vector<Piece>& pieces = work_.pieces;
  std::ranges::stable_sort(pieces, {}, &Piece::table);
  int64_t total = 0;
  for (auto first = pieces.begin(), last = first; first < pieces.end(); first = last) {
    while (last < pieces.end() && last->table == first->table) ++last;
    const TableIds ids(call, {first, last});
    if (ids.count() > 0 && Call::Includes(which, *first->table)) tables_.push_back(ids);
    total += ids.count();
  }
  FirstFault fault;
  threads_.For(total * sizeof(int64_t)).Run(pieces.size(), [&](int64_t i) {
    fault.Add(CheckIds(pieces[i]));
  });
  fault_ = fault.key();
  if (fault_ != kNoFault) tables_.clear();
}

// A table that is a small share of the work stays with one thread from start to end, and so in that
// thread's cache.
void RowGroups::Each(const Use& use) const {
  const auto bytes = [&](const TableIds& ids) {
    return ids.count() * BytesPerRow(call_.tables[ids.table()]);
  };
  std::vector<TableIds> all = tables_;
  std::ranges::sort(all, std::greater{}, bytes);
  const int64_t threads = threads_.count(), share = work_.bytes / threads;
  const auto larger_than = [&](int64_t limit) {
    return std::ranges::lower_bound(all, limit, std::greater{}, bytes) - all.begin();
  };
  // Of those that would keep the other threads waiting, each gets the same number.
  int64_t shared = threads == 1 ? 0 : larger_than(share / 3);
  shared += (larger_than(share / 8) - shared) % threads;
  const auto together = std::span(all).first(shared), alone = std::span(all).subspan(shared);
  // Largest first, so that the threads end together, and so that the room of a thread's first table
  // holds its later ones.
  std::ranges::sort(together, std::greater{}, &TableIds::spare_bytes);
  std::ranges::sort(alone, std::greater{}, &TableIds::scratch_bytes);
  if (!together.empty()) AllTogether(together, use);
  if (!alone.empty()) EachAlone(alone, use);
}

void RowGroups::EachAlone(Tables tables, const Use& use) const {
  const Scratch scratch(
      ScratchBytes(tables.first(std::min<size_t>(threads_.count(), tables.size()))));
  ShareTables(tables.size(), threads_, [&](size_t i, size_t worker) {
    const TableIds& ids = tables[i];
    char* const room = scratch.As<char>() + ScratchBytes(tables.first(worker));
    RowSums sums(call_, Threads());
    sums.Add(ids.table(), ids.Sort(room, room + ids.list_bytes(), true, Threads()));
    use(sums);
  });
}

// A table with more than one thread's share of the ids is also sorted by all threads together.
void RowGroups::AllTogether(Tables tables, const Use& use) const {
  const int64_t total = ScratchBytes(tables);
  const Scratch scratch(total);
  std::vector<char*> lists{scratch.As<char>()};
  for (const TableIds& ids : tables) lists.push_back(lists.back() + ids.list_bytes());
  std::vector<SortedIds> sorted(tables.size());
  size_t shared = 0;
  for (; shared < tables.size(); ++shared) {
    const Threads together = threads_.AtMost(tables[shared].count() / kIdsPerSortThread);
    if (together.count() == 1 || tables[shared].scratch_bytes() * threads_.count() <= total) break;
    sorted[shared] = tables[shared].Sort(lists[shared], lists.back(), false, together);
  }
  ShareTables(tables.size() - shared, threads_.For(total * 16), [&](size_t i, size_t worker) {
    char* spare = lists.back();
    for (size_t k = 0; k < worker; ++k) spare += tables[shared + k].spare_bytes();
    sorted[shared + i] = tables[shared + i].Sort(lists[shared + i], spare, false, Threads());
  });
  RowSums sums(call_, threads_);
  for (size_t i = 0; i < tables.size(); ++i) sums.Add(tables[i].table(), sorted[i]);
  use(sums);
}

}  // namespace tbe::cpu
