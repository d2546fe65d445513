// Plain descriptions of a call's tables and bags. Kernels on every platform read these; the
// pointers inside lead to the memory of the device that runs the call.
#pragma once

#include <cstdint>

#include "xla_ffi/common/formats.h"
#include "xla_ffi/common/indices.h"
#include "xla_ffi/common/optimizers.h"
#include "xla_ffi/common/quantized.h"

namespace tbe {

inline constexpr int64_t kMaxTables = 65535;  // Also bounds the batches in one call.
inline constexpr int64_t kMaxDim = 1 << 20;
inline constexpr int64_t kMaxCount = INT32_MAX - 1;  // Of a table's rows, and a call's ids or bags.
inline constexpr int64_t kPaddingId = -1;

// A pruned table's map from ids to kept rows.
struct IdMap {
  // kKeys is a hash map that takes every 64-bit value.
  enum class Kind : int32_t { kNone, kArray, kHash, kKeys };
  Kind kind;
  uint32_t slot_mask;    // Of a hash map, whose size is a power of 2.
  int64_t ids;           // The size of the id space.
  const int32_t* words;  // A row for each id; or slots of (low bits, high bits, row).

  TBE_INLINE bool Takes(int64_t id) const {
    return (kind == Kind::kKeys) | (static_cast<uint64_t>(id) < static_cast<uint64_t>(ids));
  }

  // A search goes through the slots from an id's first, until one holds it or is empty.
  static TBE_INLINE uint32_t FirstSlot(int64_t id) { return static_cast<uint32_t>(Mix(0, id)); }
  TBE_INLINE const int32_t* Slot(uint32_t number) const {
    return words + 3 * int64_t{number & slot_mask};
  }
  static TBE_INLINE bool EndsSearch(const int32_t* slot, int64_t id) {
    const uint32_t differs =
        (slot[0] ^ static_cast<int32_t>(id)) | (slot[1] ^ static_cast<int32_t>(id >> 32));
    return Min<uint32_t>(differs, ~slot[2]) == 0;
  }

  // The row stored for an id that it takes, unchecked, or -1.
  TBE_INLINE int64_t operator[](int64_t id) const {
    if (kind == Kind::kArray) return words[id];
    const uint32_t first = FirstSlot(id);
    for (uint32_t probe = 0; probe <= slot_mask; ++probe) {
      if (const int32_t* const slot = Slot(first + probe); EndsSearch(slot, id)) return slot[2];
    }
    return -1;
  }
};

struct Table {
  // What Find gives for an id that was pruned, and for any other that has no row.
  static constexpr int64_t kRemoved = -1, kOutside = -2;

  char* data;  // Null if the call needs only the shape.
  int64_t rows;
  int64_t row_bytes;
  int32_t dim;
  Format format;
  IdMap map;  // Only calls that use Find are given one.

  TBE_INLINE bool pruned() const { return map.kind != IdMap::Kind::kNone; }
  TBE_INLINE int64_t Find(int64_t id) const {
    if (!pruned()) return Holds(id) ? id : kOutside;
    return map.Takes(id) ? Checked(map[id]) : kOutside;
  }
  // What Find makes of a row that the map gave.
  TBE_INLINE int64_t Checked(int64_t row) const {
    return static_cast<uint64_t>(row - kRemoved) <= static_cast<uint64_t>(rows) ? row : kOutside;
  }

  TBE_INLINE bool Holds(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(rows);
  }
  TBE_INLINE char* Row(int64_t id) const { return data + id * row_bytes; }
};

enum class Pooling : int32_t { kSum, kMean, kMax, kNone };

// One `Bags`, with the output of its lookup or that output's cotangent.
struct Batch {
  Indices ids;
  Indices offsets;       // bags + 1 entries.
  const float* weights;  // Null if unweighted.
  int64_t capacity;      // The length of ids.
  int64_t bags;
  char* values;  // The output or the cotangent.
  int64_t value_count;
  int32_t* winners;  // Shaped like values: the place in its bag of each maximum. May be null.
  Format format;     // Of values.
  Pooling pooling;
  int32_t first_feature, features;
  bool skip_bad_ids;

  TBE_INLINE bool pooled() const { return pooling != Pooling::kNone; }
  TBE_INLINE float Weight(int64_t position) const { return weights ? weights[position] : 1.0f; }

  // Whether an id that its table does not hold is an error.
  TBE_INLINE bool Rejects(int64_t id) const { return (id != kPaddingId) & !skip_bad_ids; }

  // Offsets start at 0, never fall, and stay within ids.
  TBE_INLINE bool OffsetIsValid(int64_t i) const {
    return i == 0 ? offsets[0] == 0 : offsets[i - 1] <= offsets[i] && offsets[i] <= capacity;
  }

  // A unit is what makes one output row: a bag, or an id when there is no pooling.
  // Unit u covers the ids [UnitStart(u), UnitStart(u + 1)).
  TBE_INLINE int64_t UnitStart(int64_t unit) const { return pooled() ? offsets[unit] : unit; }
  TBE_INLINE int64_t FirstUnit(int64_t bag) const { return pooled() ? bag : offsets[bag]; }

  // What a unit's sum is multiplied by, given how many of its ids count.
  TBE_INLINE float Scale(int64_t count) const {
    return pooling == Pooling::kMean && count > 1 ? 1.0f / static_cast<float>(count) : 1.0f;
  }
};

// A run of a batch's bags that read one table.
struct Feature {
  int32_t batch, table;
  int64_t first_bag, bags;
  int64_t origin, stride;

  TBE_INLINE int64_t end_bag() const { return first_bag + bags; }
  // Where a unit's row starts in the batch's values, in elements.
  TBE_INLINE int64_t ValueIndex(int64_t unit) const { return origin + unit * stride; }
};

struct Layout {
  const Table* tables;
  const Batch* batches;
  const Feature* features;
  int32_t table_count, batch_count, feature_count;
};

// How one table is trained.
struct Training {
  static constexpr int32_t kFrozen = -1;
  int32_t kind;      // An index into Optimizers, or kFrozen.
  int32_t settings;  // An index into the call's settings.
  uint64_t seed;
  bool stochastic_rounding;
  float* slots[kMaxSlots];
  int32_t slot_widths[kMaxSlots];  // Floats a row: 0, 1 or dim.
  const uint64_t* keys;            // Of a store's cached rows. Null if each row is its own key.

  TBE_INLINE uint64_t NoiseKey(int64_t row) const {
    return keys && stochastic_rounding ? keys[row] : row;
  }
  TBE_INLINE float* SlotRow(int slot, int64_t row) const {
    return slots[slot] + row * slot_widths[slot];
  }
};

// What one step's updates of one table have in common.
struct Step {
  Settings settings;
  uint64_t noise_stream;
};

// `count` is the number of steps already taken.
TBE_INLINE Step MakeStep(const Training& training, int table, const Settings* settings,
                         int32_t count) {
  return {Prepared(training.kind, settings[training.settings], int64_t{Max(count, 0)} + 1),
          Mix(Mix(training.seed, count), table)};
}

TBE_INLINE int32_t NextCount(int32_t count) { return count == INT32_MAX ? count : count + 1; }

// Which of a batch's features owns the id at `position`. The offsets must be valid.
TBE_INLINE int64_t FeatureOfId(const Layout& layout, const Batch& batch, int64_t position) {
  return LastAtMost(batch.features, position, [&](int64_t f) TBE_LAMBDA {
    return batch.offsets[layout.features[batch.first_feature + f].first_bag];
  });
}

// What a unit's sum is multiplied by: 1, or for a mean, 1 over the ids that the table holds.
TBE_INLINE float UnitScale(const Batch& batch, const Table& table, int64_t begin, int64_t end) {
  if (batch.pooling != Pooling::kMean) return 1.0f;
  int64_t count = 0;
  for (int64_t i = begin; i < end; ++i) count += table.Holds(batch.ids[i]);
  return batch.Scale(count);
}

}  // namespace tbe
