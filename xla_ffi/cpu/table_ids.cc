#include "xla_ffi/cpu/table_ids.h"

#include <algorithm>
#include <utility>

#include "xla_ffi/cpu/sort.h"

namespace tbe::cpu {
namespace {

bool HasSourceForEachId(const Batch& batch) {
  return batch.weights || batch.pooling == Pooling::kMax;
}

int64_t CountSources(const Piece& piece) {
  return HasSourceForEachId(*piece.batch) ? piece.id_count() : piece.end - piece.begin;
}

const char* Cotangent(const Piece& piece, int64_t unit) {
  return piece.batch->values + piece.feature->ValueIndex(unit) * ElementBytes(piece.batch->format);
}

void ListSources(const Piece& piece, Source* out) {
  const Batch batch = *piece.batch;
  const char* cotangent = Cotangent(piece, piece.begin);
  const int64_t stride = Cotangent(piece, piece.begin + 1) - cotangent;
  const int32_t number = piece.feature->batch;
  for (int64_t unit = piece.begin, last = piece.end; unit < last; ++unit, cotangent += stride) {
    const int64_t begin = batch.UnitStart(unit), end = batch.UnitStart(unit + 1);
    const float scale = UnitScale(batch, *piece.table, begin, end);
    if (!HasSourceForEachId(batch)) {
      *out++ = {cotangent, {scale}, number};
    } else if (batch.weights) {
      for (int64_t i = begin; i < end; ++i)
        *out++ = {cotangent, {scale * batch.weights[i]}, number};
    } else {
      for (int32_t place = 0; place < end - begin; ++place)
        *out++ = {cotangent, {.place = place}, number};
    }
  }
}

// Writes an entry for each id that the table holds, and returns how many.
int64_t ListEntries(const Piece& piece, uint32_t first_source, Entry* entries) {
  Batch batch = *piece.batch;
  int64_t begin = piece.begin, end = piece.end;
  const int64_t count = piece.id_count(), rows = piece.table->rows;
  // Until they are written, the entries have room for the bounds.
  const bool singles =
      batch.pooled() && count == end - begin &&
      ActiveKernels().list_bounds(batch.offsets, begin, count, reinterpret_cast<int32_t*>(entries));
  if (singles || HasSourceForEachId(batch)) {
    batch.pooling = Pooling::kNone;
    begin = piece.first_id();
    end = begin + count;
  }
  if (ActiveKernels().list_entries(batch, begin, end, rows, first_source, entries)) return count;
  int64_t held = 0;
  for (const Entry entry : std::span(entries, count)) {  // Padding is hard to predict.
    entries[held] = entry;
    held += entry.row < rows;
  }
  return held;
}

}  // namespace

FaultKey CheckIds(const Piece& piece) {
  const Batch& batch = *piece.batch;
  if (batch.skip_bad_ids ||
      ActiveKernels().all_valid(batch.ids, piece.first_id(), piece.id_count(), piece.table->rows))
    return kNoFault;
  for (int64_t i = piece.first_id(), end = i + piece.id_count(); i < end; ++i) {
    if (!piece.table->Holds(batch.ids[i]) && batch.Rejects(batch.ids[i])) return piece.BadId(i);
  }
  return kNoFault;
}

TableIds::TableIds(const Call& call, std::span<const Piece> pieces) : pieces_(pieces) {
  const Batch& batch = *pieces[0].batch;
  const bool usual = pieces[0].feature == pieces.back().feature && !batch.weights &&
                     batch.pooling != Pooling::kMean && !call.any_winners;
  for (const Piece& piece : pieces) {
    count_ += piece.id_count();
    sources_ += usual ? 0 : CountSources(piece);
  }
}

SortedIds TableIds::Sort(char* lists, char* spare, bool spare_stays, const Threads& threads) const {
  Entry* const entries = reinterpret_cast<Entry*>(lists);
  Source* const sources = sources_ ? reinterpret_cast<Source*>(entries + count_) : nullptr;
  struct Listed {
    int64_t place, source, count;
  };
  std::vector<Listed> listed(pieces_.size());
  for (size_t i = 1; i < listed.size(); ++i) {
    listed[i].place = listed[i - 1].place + pieces_[i - 1].id_count();
    listed[i].source = listed[i - 1].source + CountSources(pieces_[i - 1]);
  }
  threads.Run(listed.size(), [&](int64_t i) {
    auto& [place, source, count] = listed[i];
    count = ListEntries(pieces_[i], static_cast<uint32_t>(source), entries + place);
    if (sources) ListSources(pieces_[i], sources + source);
  });
  size_t total = 0;
  for (const auto& [place, source, count] : listed) {  // Closes the padding's gaps.
    if (std::cmp_less(total, place))
      std::copy(entries + place, entries + place + count, entries + total);
    total += count;
  }
  const Piece& piece = pieces_[0];
  Entry* sorted = SortByRow(entries, reinterpret_cast<Entry*>(spare), total,
                            static_cast<uint32_t>(piece.table->rows - 1), threads);
  if (sorted != entries && !spare_stays) sorted = std::copy_n(sorted, total, entries) - total;
  const char* const first = Cotangent(piece, piece.begin);
  return {{sorted, total}, {sources, first, Cotangent(piece, piece.begin + 1) - first}};
}

}  // namespace tbe::cpu
