// One table: an index from each key to its line in the cache or its record in the log. The caller
// locks. A call that throws `Error` has changed no row, count or key.
#pragma once

#include <mutex>
#include <optional>

#include "xla_ffi/cpu/kernels.h"
#include "xla_ffi/store/cache.h"
#include "xla_ffi/store/index.h"
#include "xla_ffi/store/log.h"
#include "xla_ffi/store/reader.h"

namespace tbe::store {

// Keys whose lines are wanted. A line that starts negative is left as it is.
struct Request {
  static constexpr int32_t kForeign = INT32_MAX;  // Given for a key of another store's bucket.
  static constexpr int64_t kMostKeys = 4096;      // In one that a StoredTable is given.

  int64_t table;
  const uint64_t* keys;
  int32_t* lines;
  int64_t count;
};

// What marks the rows that one call writes.
struct Stamp {
  uint64_t version;
  uint32_t step;
};

struct Eviction {
  int64_t oldest_step;  // Keys last written before it go,
  int64_t least_seen;   // and those seen less often;
  int64_t most_rows;    // then the oldest rows, until this many are left.
  // Keys that wait for admission also go if they are older than every row that the budget keeps.
  // If other stores share that budget, this is the step of the oldest such row.
  std::optional<int64_t> oldest_waiting;
};

struct Counters {
  int64_t rows, waiting_keys, hits, misses, rows_read, rows_prefetched;
};

class StoredTable {
 public:
  StoredTable(const Shape& shape, const std::string& directory, Segments segments);
  StoredTable(const StoredTable&) = delete;

  const Shape& shape() const { return shape_; }
  const Counters& counters() const { return counters_; }
  const Index& index() const { return index_; }
  Cache& cache() { return cache_; }
  Log& log() { return log_; }
  // The size of a log with no dead records, dirty rows included.
  int64_t needed_bytes() const;

  // The keys of a call that are not cached.
  struct Misses {
    std::vector<uint64_t> keys;                      // Distinct.
    std::vector<std::pair<int32_t*, int32_t>> asks;  // A line to fill in, and which key's it is.
  };
  // Fills in the lines of cached keys, and returns whether that was all of them. Hold then keeps
  // them from this call's Load. Several threads may call either at once.
  bool FindCached(const Request& request) const;
  void Hold(const Request& request, bool warms) const;
  // Changes whenever a key leaves its line.
  int64_t departures() const { return departures_; }
  // Once FindCached has seen the requests. Counts hits and misses if `counted`.
  Misses ListMisses(std::span<const Request> requests, bool any, bool counted);
  void Load(const Misses& misses, int64_t quota, const cpu::Threads& threads);
  // Records that an optimizer has stepped these lines, and admits their keys or undoes the step.
  // Several threads may call it at once, for different lines.
  void Trained(cpu::RowUses lines, Stamp stamp);

  // Empties the cache's lines from `quota` on.
  void Trim(int64_t quota);
  // Writes every dirty row to the log.
  void Flush();

  // These two pass the cache by. `found` says which keys have rows; the rest get first values.
  void Read(std::span<const uint64_t> keys, Rows out, bool* found, const cpu::Threads& threads);
  // Of equal keys the last wins. With null `rows` the keys wait for admission.
  void Write(std::span<const Entry> entries, const Rows* rows);

  // Where the rows of those keys that are not cached lie, ascending.
  std::vector<Location> Locate(std::span<const uint64_t> keys);
  // Returns how many rows went.
  int64_t Evict(const Eviction& eviction);
  // Points keys at copies of their records, unless those have died meanwhile.
  void Relocate(std::span<const Entry> entries, std::span<const Location> from, Location to);

 private:
  // A value of the index.
  struct Place {
    uint64_t bits;
    static_assert(uint64_t{kMostSeen} >> (62 - kLocationBits) == 0);

    static Place OfLine(int64_t line) { return {static_cast<uint64_t>(line) << 2 | 1}; }
    static Place OfRecord(Location location, uint32_t seen) {
      return {(uint64_t{Min(seen, kMostSeen)} << kLocationBits | location) << 2 | 2};
    }
    bool cached() const { return bits & 1; }
    bool stored() const { return bits & 2; }
    int32_t line() const { return static_cast<int32_t>(bits >> 2); }
    Location location() const { return bits >> 2 & ((Location{1} << kLocationBits) - 1); }
    uint32_t seen() const { return static_cast<uint32_t>(bits >> (2 + kLocationBits)); }
  };

  int64_t& Census(bool admitted) { return admitted ? counters_.rows : counters_.waiting_keys; }
  bool HasStoredRow(Place place) const { return place.stored() && log_.HasRow(place.location()); }
  void Clean(std::span<const int32_t> lines);
  void Vacate(std::span<const int32_t> lines);
  // Ends what an index value stood for, once it has been replaced or erased.
  void Forget(Place place);

  const Shape shape_;
  Index index_;
  Cache cache_;
  Log log_;
  Counters counters_{};
  int64_t dirty_ = 0, departures_ = 0;
  std::mutex training_;  // Guards the log and the counts while Trained runs.
};

}  // namespace tbe::store
