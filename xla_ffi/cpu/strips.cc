#include "xla_ffi/cpu/strips.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "xla_ffi/cpu/pruned.h"

namespace tbe::cpu {
namespace {

// Writes to `room` only if there are more than the shared ones.
const float* Ones(float* room, int64_t count) {
  static constexpr auto kOnes = [] {
    std::array<float, kMostPieceRows> ones;
    ones.fill(1.0f);
    return ones;
  }();
  if (count <= kMostPieceRows) return kOnes.data();
  std::fill_n(room, count, 1.0f);
  return room;
}

// The usual case, where the table holds every id. Returns whether each unit has one.
bool ListUnits(const Piece& piece, const StripStorage& out) {
  const Batch& batch = *piece.batch;
  const int64_t units = piece.end - piece.begin;
  bool singles = true;
  if (batch.pooled()) {
    singles = ActiveKernels().list_bounds(batch.offsets, piece.begin, units, out.bounds);
  } else {
    std::iota(out.bounds, out.bounds + units + 1, 0);
  }
  if (batch.pooling == Pooling::kMean) {
    for (int64_t u = 0; u < units; ++u)
      out.scales[u] = batch.Scale(out.bounds[u + 1] - out.bounds[u]);
  }
  if (batch.weights) std::copy_n(batch.weights + piece.first_id(), piece.id_count(), out.weights);
  return singles;
}

// Marks the units that have a bad id.
FaultKey SpoilUnits(const Piece& piece, const StripStorage& out) {
  const Batch& batch = *piece.batch;
  FaultKey fault = kNoFault;
  for (int64_t unit = piece.begin; unit < piece.end; ++unit) {
    for (int64_t i = batch.UnitStart(unit); i < batch.UnitStart(unit + 1); ++i) {
      if (piece.table->Find(batch.ids[i]) != Table::kOutside || !batch.Rejects(batch.ids[i]))
        continue;
      fault = Min(fault, piece.BadId(i));
      out.scales[unit - piece.begin] = NotANumber();
    }
  }
  return fault;
}

// Any other case. Bags' lengths and which ids are held are hard to predict, so no branch depends on
// them: one loop goes over the ids, and another over the units.
template <class Find>
FaultKey ListHeld(const Piece& piece, const StripStorage& out, Find&& find) {
  const Batch batch = *piece.batch;
  const Table table = *piece.table;
  const int64_t first = piece.first_id(), count = piece.id_count();
  struct Counts {
    int32_t held, counted;  // A mean also counts the ids that were pruned.
  };
  const Array<Counts> before(count + 1);
  Counts seen = before[0] = {};
  bool bad = false;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t id = batch.ids[first + i], row = find(i, id);
    out.rows[seen.held] = table.Row(row & ~(row >> 63));
    out.weights[seen.held] = batch.Weight(first + i);
    out.places[seen.held] = static_cast<int32_t>(i);
    before[i + 1] = seen = {seen.held + (row >= 0), seen.counted + (row != Table::kOutside)};
    bad |= (row == Table::kOutside) & batch.Rejects(id);
  }
  out.bounds[0] = out.starts[0] = 0;
  for (int64_t u = 0; u < piece.end - piece.begin; ++u) {
    const int64_t end = out.starts[u + 1] =
        static_cast<int32_t>(batch.UnitStart(piece.begin + u + 1) - first);
    out.bounds[u + 1] = before[end].held;
    out.scales[u] = batch.Scale(before[end].counted - before[out.starts[u]].counted);
  }
  return bad ? SpoilUnits(piece, out) : kNoFault;
}

FaultKey ListHeld(const Piece& piece, const StripStorage& out) {
  const Table table = *piece.table;
  if (!table.pruned())
    return ListHeld(piece, out, [=](int64_t, int64_t id) { return table.Find(id); });
  const Array<int32_t> rows(piece.id_count());
  FindPruned(table, piece.batch->ids, piece.first_id(), piece.id_count(), &rows[0]);
  return ListHeld(piece, out, [&](int64_t i, int64_t) { return rows[i]; });
}

}  // namespace

StripStorage::StripStorage(int64_t most_rows, int64_t most_units)
    : bytes_((most_rows + kLookAhead) * sizeof(char*) + (2 * most_rows + 3 * most_units + 2) * 4),
      rows(reinterpret_cast<const char**>(&bytes_[0])),
      weights(reinterpret_cast<float*>(rows + most_rows + kLookAhead)),
      scales(weights + most_rows),
      bounds(reinterpret_cast<int32_t*>(scales + most_units)),
      starts(bounds + most_units + 1),
      places(starts + most_units + 1) {}

void StripStorage::PrefetchFirst(int64_t count, int64_t row_bytes) const {
  for (int64_t i = 0, first = Min(count, PrefetchDistance(row_bytes)); i < first; ++i)
    Prefetch(rows[i], Min<int64_t>(row_bytes, 4096));
}

Strip StripStorage::Finish(int64_t units, int dim, Filled filled) const {
  const int64_t count = bounds[units];
  std::fill_n(&rows[count], kLookAhead, count ? rows[count - 1] : nullptr);
  return {rows,   filled.weights ? weights : Ones(weights, count), nullptr, bounds,
          bounds, filled.scales ? scales : Ones(scales, units),    units,   dim};
}

PieceStrip::PieceStrip(const Piece& piece) : storage(piece.id_count(), piece.end - piece.begin) {
  const Table& table = *piece.table;
  const int64_t count = piece.id_count();
  const bool all = !table.pruned() && ActiveKernels().list_rows(piece.batch->ids, piece.first_id(),
                                                                count, table, storage.rows);
  if (!all) fault = ListHeld(piece, storage);
  storage.PrefetchFirst(all ? count : storage.bounds[piece.end - piece.begin], table.row_bytes);
  const bool singles = all && ListUnits(piece, storage);
  strip = storage.Finish(piece.end - piece.begin, table.dim,
                         {.weights = !all || piece.batch->weights,
                          .scales = !all || piece.batch->pooling == Pooling::kMean});
  strip.singles = singles;
  if (all) return;
  strip.places = storage.places;
  strip.starts = storage.starts;
}

}  // namespace tbe::cpu
