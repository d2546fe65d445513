// What a store should hold, in std::maps, and calls that act on a store and its model together.
#pragma once

#include <map>

#include "tests/store_engine/expect.h"
#include "tests/store_engine/memory.h"
#include "xla_ffi/store/store.h"

namespace tbe::store::test {

using memory::Scarce;

inline constexpr char kPath[] = "/store";

struct Row {
  std::string bytes;  // Empty while the key waits for admission.
  uint32_t step = 0, seen = 0;

  bool operator==(const Row&) const = default;
};

using Keyed = std::map<uint64_t, Row>;

struct State {
  int32_t step = 0;
  std::vector<Keyed> tables;

  bool operator==(const State&) const = default;
};

struct Batch {
  uint64_t seed;
  int64_t range;  // As in RandomKeys.
};

// Rows in memory.
class Buffer {
 public:
  Buffer(const Shape& shape, int64_t count);
  const Rows& rows() const { return rows_; }

 private:
  std::vector<char> parts_[kParts];
  Rows rows_;
};

std::string BytesOf(const Rows& rows, int64_t row);
// Of one table of float32 weights, with no optimizer state and no admission.
Options PlainOptions(int32_t dim);
Options RandomOptions(Random& random, int64_t tables);
// With repeats, from about `range` keys that include 0, -1 and pairs that differ only in high bits.
std::vector<uint64_t> RandomKeys(Random& random, int64_t count, int64_t range);
std::vector<uint64_t> OwnedKeys(Random& random, const Shape& shape, int64_t count, int64_t range);

View WholeView(const Store& store, const Manifest& picture, int64_t table, bool with_rows);
State Contents(const Store& store, const Manifest& picture);
inline State Contents(Store& store) { return Contents(store, store.Picture()); }

// These check what the store gives against `state`, and change that only if the store returns.

// A lookup or a step on random keys, which equal batches share. Only the store's lock guards
// `state`, also in then().
void Step(
    Store& store, State& state, Random& random, Batch batch, bool trains,
    const std::function<void()>& then = [] {});
void WriteKeys(Store& store, State& state, Random& random, int64_t table,
               const std::vector<uint64_t>& keys, bool with_rows);
void ReadKeys(Store& store, const State& state, int64_t table, const std::vector<uint64_t>& keys);
void EvictKeys(Store& store, State& state, int64_t table, int64_t most_age, int64_t least_seen,
               int64_t most_rows);

}  // namespace tbe::store::test
