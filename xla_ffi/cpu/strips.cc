#include "xla_ffi/cpu/strips.h"

#include <algorithm>
#include <type_traits>

namespace tbe::cpu {
namespace {

// The usual case, in flat loops that the compiler vectorizes. Returns false if any id is not in
// the table.
template <class Id>
bool ListAll(const Piece& piece, const StripStorage& out) {
  using Unsigned = std::make_unsigned_t<Id>;
  const Id* const ids = static_cast<const Id*>(piece.batch->ids.data) + piece.first_id();
  const auto base = reinterpret_cast<uintptr_t>(piece.table->data);
  const auto row_bytes = static_cast<uint32_t>(piece.table->row_bytes);
  const auto last = static_cast<Unsigned>(piece.table->rows - 1);
  const char** const rows = &out.rows[0];
  Unsigned signs = 0;
  for (int64_t i = 0, count = piece.id_count(); i < count; ++i) {
    const auto id = static_cast<Unsigned>(ids[i]);
    signs |= id | (last - id);
    rows[i] = reinterpret_cast<const char*>(base + uint64_t{static_cast<uint32_t>(id)} * row_bytes);
  }
  return static_cast<Id>(signs) >= 0;
}

void ListUnits(const Piece& piece, const StripStorage& out) {
  const Batch batch = *piece.batch;
  const int64_t first = piece.first_id(), begin = piece.begin, units = piece.end - begin;
  int32_t* const bounds = &out.bounds[0];
  for (int64_t u = 0; u <= units; ++u)
    bounds[u] = static_cast<int32_t>(batch.UnitStart(begin + u) - first);
  float* const scales = &out.scales[0];
  for (int64_t u = 0; u < units; ++u) scales[u] = batch.Scale(bounds[u + 1] - bounds[u]);
  if (batch.weights) {
    std::copy_n(batch.weights + first, bounds[units], &out.weights[0]);
  } else {
    std::fill_n(&out.weights[0], bounds[units], 1.0f);
  }
}

FaultKey ListHeld(const Piece& piece, const StripStorage& out) {
  const Batch batch = *piece.batch;
  const Table table = *piece.table;
  FaultKey fault = kNoFault;
  int32_t count = out.bounds[0] = 0;
  for (int64_t u = 0; u < piece.end - piece.begin; ++u) {
    const int64_t begin = batch.UnitStart(piece.begin + u),
                  end = batch.UnitStart(piece.begin + u + 1);
    bool bad = false;
    int64_t removed = 0;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t id = batch.ids[i], row = table.Find(id);
      out.rows[count] = table.Row(Max<int64_t>(row, 0));
      out.weights[count] = batch.Weight(i);
      out.places[count] = static_cast<int32_t>(i - begin);
      count += row >= 0;
      removed += row == Table::kRemoved;
      if ((row == Table::kOutside) & batch.Rejects(id)) [[unlikely]] {
        fault = Min(fault, piece.BadId(i));
        bad = true;
      }
    }
    out.bounds[u + 1] = count;
    out.scales[u] = bad ? NotANumber() : batch.Scale(count - out.bounds[u] + removed);
  }
  return fault;
}

}  // namespace

StripStorage::StripStorage(int64_t most_rows, int64_t most_units)
    : rows(most_rows + kLookAhead),
      weights(most_rows),
      places(most_rows),
      bounds(most_units + 1),
      scales(most_units) {}

Strip StripStorage::Finish(int64_t units, int dim) const {
  const int64_t count = bounds[units];
  std::fill_n(&rows[count], kLookAhead, count ? rows[count - 1] : nullptr);
  return {&rows[0], &weights[0], nullptr, &bounds[0], &scales[0], units, dim};
}

PieceStrip::PieceStrip(const Piece& piece) : storage(piece.id_count(), piece.end - piece.begin) {
  const bool all = !piece.table->pruned() &&
                   (piece.batch->ids.wide ? ListAll<int64_t> : ListAll<int32_t>)(piece, storage);
  if (all) {
    ListUnits(piece, storage);
  } else {
    fault = ListHeld(piece, storage);
  }
  strip = storage.Finish(piece.end - piece.begin, piece.table->dim);
  if (!all) strip.places = &storage.places[0];
}

}  // namespace tbe::cpu
