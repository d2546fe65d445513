#include "xla_ffi/cpu/pruned.h"

#include <utility>

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/cpu/pipeline.h"

namespace tbe::cpu {
namespace {

constexpr int64_t kBlock = 2048;

// Each round looks at one more slot for every id that is left, since where a search ends is hard to
// predict.
template <class Id>
void Search(const IdMap map, const Id* ids, int64_t count, int32_t* __restrict rows) {
  uint32_t slots[kBlock];
  int32_t places[kBlock];
  int64_t left = 0;
  const auto look = [&](int64_t i) TBE_LAMBDA {
    const int32_t* const slot = map.Slot(slots[i]++);
    rows[i] = slot[2];
    places[left] = static_cast<int32_t>(i);
    left += !IdMap::EndsSearch(slot, ids[i]);
  };
  Pipeline(
      count,
      [&](int64_t i) TBE_LAMBDA {
        __builtin_prefetch(map.Slot((slots[i] = IdMap::FirstSlot(ids[i])) + 3));
        return map.Slot(slots[i]);
      },
      look);
  for (uint32_t probe = 1; left > 0 && probe <= map.slot_mask; ++probe) {
    for (int64_t s = 0, last = std::exchange(left, 0); s < last; ++s) look(places[s]);
  }
  for (int64_t s = 0; s < left; ++s) rows[places[s]] = -1;  // Only if no slot is empty.
}

template <class Id>
void FindBlock(const Table table, const Id* ids, int64_t count, int32_t* __restrict rows) {
  if (table.map.kind == IdMap::Kind::kArray) {
    const auto word = [&](int64_t i) {
      return table.map.words + (table.map.Takes(ids[i]) ? ids[i] : 0);
    };
    Pipeline(count, word, [&](int64_t i) { rows[i] = table.map.ids > 0 ? *word(i) : -1; });
  } else {
    Search(table.map, ids, count, rows);
  }
  for (int64_t i = 0; i < count; ++i)
    rows[i] =
        static_cast<int32_t>(table.map.Takes(ids[i]) ? table.Checked(rows[i]) : Table::kOutside);
}

}  // namespace

void FindPruned(const Table& table, Indices ids, int64_t first, int64_t count, int32_t* rows) {
  VisitIndices(ids, [&](const auto* values) {
    for (int64_t at = 0; at < count; at += kBlock)
      FindBlock(table, values + first + at, Min(kBlock, count - at), rows + at);
  });
}

}  // namespace tbe::cpu
