// Bad values found by a kernel. Compiled code never fails on one: it reports it and goes on.
#pragma once

#include "xla_ffi/common/layout.h"
#include "xla_ffi/common/move.h"

namespace tbe {

// In order of precedence. Every kind before kGradient spoils the whole batch.
enum class FaultKind : int64_t {
  kNone,
  kOffset,
  kId,
  kSetting,
  kOverflow,
  kMove,
  kGradient,
  kUnquantizable
};

// A fault packed so that the smallest key is the one to report, whichever thread finds it first.
using FaultKey = unsigned long long;  // The type of CUDA's atomicMin.
inline constexpr FaultKey kNoFault = ~FaultKey{0};

// For offsets and ids, `owner` is the batch and `place` the position. For settings they are the
// optimizer and the setting; otherwise the table, and the distinct rows or the row.
TBE_INLINE FaultKey MakeFault(FaultKind kind, int64_t owner, int64_t place) {
  return static_cast<FaultKey>(kind) << 56 | static_cast<FaultKey>(owner) << 32 |
         static_cast<uint32_t>(place);
}

TBE_INLINE FaultKey MakeFault(MoveFault what, int64_t place) {
  return MakeFault(FaultKind::kMove, static_cast<int64_t>(what), place);
}

TBE_INLINE FaultKey CheckBag(const Move& move, int64_t segment, int64_t bag) {
  int64_t place = 0;
  const MoveFault what = move.CheckBag(segment, bag, place);
  return what == MoveFault::kNone ? kNoFault : MakeFault(what, place);
}

TBE_INLINE FaultKind KindOf(FaultKey key) {
  return key == kNoFault ? FaultKind::kNone : static_cast<FaultKind>(key >> 56);
}

TBE_INLINE int64_t OwnerOf(FaultKey key) { return (key >> 32) & 0xffffff; }

TBE_INLINE bool SpoilsBatch(FaultKey key) { return key < MakeFault(FaultKind::kGradient, 0, 0); }

// Every call's first result. All zeros means success.
struct Fault {
  FaultKind kind;
  int64_t feature, table, place, value, limit;
};

inline constexpr int64_t kNoFeature = -1;  // The ids name rows to write, and are not a lookup's.

// The key of a Fault that is given as words. A kind whose details need its own call gives none.
TBE_INLINE FaultKey KeyOfWords(const int32_t* words) {
  const auto kind = static_cast<FaultKind>(words[0]);
  const bool whole = kind == FaultKind::kSetting || kind == FaultKind::kGradient ||
                     kind == FaultKind::kUnquantizable;
  constexpr int kTable = 4, kPlace = 6;
  return whole ? MakeFault(kind, words[kTable] & 0xffffff, words[kPlace]) : kNoFault;
}

TBE_INLINE void ExplainMove(MoveFault what, const Move& move, Fault& fault) {
  if (what == move.ruler.name) {
    fault.value = move.ruler.values[fault.place];
    fault.limit = move.ruler.most_end;
  } else if (what == MoveFault::kOffsets) {
    fault.value = move.offsets[fault.place];
    fault.limit = move.rows;
  } else if (what != MoveFault::kSegment) {
    fault.value = move.out_offsets[fault.place];
    fault.limit = move.out_rows;
  }
}

// Looks up the details that a key leaves out.
TBE_INLINE Fault Explain(FaultKey key, const Layout& layout, const Move& move) {
  Fault fault{};
  fault.kind = KindOf(key);
  if (key == kNoFault) return fault;
  const int64_t owner = OwnerOf(key);
  fault.place = key & 0xffffffff;
  if (fault.kind != FaultKind::kOffset && fault.kind != FaultKind::kId) {
    fault.table = owner;
    if (fault.kind == FaultKind::kMove) ExplainMove(static_cast<MoveFault>(owner), move, fault);
    return fault;
  }
  const Batch& batch = layout.batches[owner];
  const Feature* features = layout.features + batch.first_feature;
  if (fault.kind == FaultKind::kOffset) {
    fault.feature = LastAtMost(batch.features, fault.place - 1,
                               [&](int64_t f) TBE_LAMBDA { return features[f].first_bag; });
    fault.value = batch.offsets[fault.place];
    fault.limit = batch.capacity;
  } else {
    fault.feature = FeatureOfId(layout, batch, fault.place);
    fault.table = features[fault.feature].table;
    fault.value = batch.ids[fault.place];
    const Table& table = layout.tables[fault.table];
    fault.limit = table.pruned() ? table.map.ids : table.rows;
    if (table.map.kind == IdMap::Kind::kKeys) fault.limit = -1;
    if (batch.value_count == 0) fault.feature = kNoFeature;
  }
  return fault;
}

TBE_INLINE FaultKey CheckSettings(const Settings& settings, int64_t optimizer) {
  for (int i = 0; i < kMaxSettings; ++i) {
    if (!IsFinite(settings.values[i])) return MakeFault(FaultKind::kSetting, optimizer, i);
  }
  return kNoFault;
}

// Written over the first id or offset of something derived from bad values, so that no later
// call takes it.
inline constexpr int32_t kSpoilt = INT32_MIN + 1;

}  // namespace tbe
