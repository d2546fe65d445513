// StoredTable's calls that move rows into and out of the cache.
#include <algorithm>
#include <numeric>

#include "xla_ffi/cpu/pipeline.h"
#include "xla_ffi/store/table.h"

namespace tbe::store {
namespace {

constexpr int32_t kMissed = Request::kForeign - 1;  // Between FindCached and Load. Past any line.
constexpr int64_t kLinesPerWrite = 1 << 16;

bool IsLine(int32_t line) { return line >= 0 && line < kMissed; }

}  // namespace

bool StoredTable::FindCached(const Request& request) const {
  const auto [table, keys, lines, count] = request;
  const bool owns_all = shape_.buckets.OwnsAll();
  bool all = true;
  uint64_t places[Request::kMostKeys];
  index_.FindAll({keys, keys + count}, places);
  for (int64_t i = 0; i < count; ++i) {
    if (lines[i] < 0) continue;
    if (const Place place{places[i]}; place.cached()) [[likely]] {
      lines[i] = place.line();
    } else if (owns_all || shape_.buckets.Owns(keys[i])) {
      lines[i] = kMissed;
      all = false;
    } else {
      lines[i] = Request::kForeign;
    }
  }
  return all;
}

void StoredTable::Hold(const Request& request, bool warms) const {
  const int32_t* const lines = request.lines;
  const Line* const first = cache_.lines();
  cpu::Pipeline(
      request.count, [&](int64_t i) { return first + (IsLine(lines[i]) ? lines[i] : 0); },
      [&](int64_t i) {
        if (IsLine(lines[i])) cache_.Use(lines[i], warms);
      });
}

StoredTable::Misses StoredTable::ListMisses(std::span<const Request> requests, bool any,
                                            bool counted) {
  Misses misses;
  std::vector<uint64_t> keys;
  for (const Request& request : requests) {
    for (int64_t i = 0; any && i < request.count; ++i) {
      if (request.lines[i] != kMissed) continue;
      misses.asks.emplace_back(request.lines + i, 0);
      keys.push_back(request.keys[i]);
    }
    if (counted) counters_.hits += request.count;
  }
  if (keys.empty()) return misses;
  const std::vector<int32_t> firsts = FirstPlaces(keys);
  for (size_t i = 0; i < keys.size(); ++i) {
    const bool first = firsts[i] == static_cast<int32_t>(i);
    misses.asks[i].second =
        first ? static_cast<int32_t>(misses.keys.size()) : misses.asks[firsts[i]].second;
    if (first) misses.keys.push_back(keys[i]);
  }
  if (counted) {
    counters_.hits -= misses.keys.size();
    counters_.misses += misses.keys.size();
  }
  return misses;
}

void StoredTable::Load(const Misses& misses, int64_t quota, const cpu::Threads& threads) {
  const int64_t count = misses.keys.size();
  if (count == 0) return;
  const std::vector<int32_t> lines = cache_.Choose(count, quota);
  Vacate(lines);

  const auto key = [&](int64_t i) { return misses.keys[i]; };
  std::vector<Wanted> wanted;
  std::vector<int64_t> rowless;
  int64_t unseen = 0;
  const std::vector<uint64_t> places = index_.FindAll(misses.keys);
  for (int64_t i = 0; i < count; ++i) {
    const Place place{places[i]};
    unseen += !place.stored();
    if (HasStoredRow(place)) {
      wanted.push_back({place.location(), key(i), lines[i]});
    } else {
      rowless.push_back(i);
    }
  }
  const Rows rows = cache_.rows();
  ReadRows(log_.segments(), wanted, rows, threads);
  counters_.rows_read += wanted.size();
  threads.RunSlices(rowless.size(), (1 << 20) / shape_.row_bytes() + 1,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t i = begin; i < end; ++i)
                        rows.Initialize(lines[rowless[i]], key(rowless[i]));
                    });

  index_.Reserve(unseen);
  index_.Each(count, key, [&](int64_t i, Index::Start start) {
    const Place place{index_.Set(key(i), Place::OfLine(lines[i]).bits, start)};
    Line& line = cache_.line(lines[i]);
    line.state = place.stored() ? Line::State::kClean : Line::State::kUnseen;
    line.location = place.location();
    line.seen = place.seen();
    line.admitted = HasStoredRow(place);
    cache_.keys()[lines[i]] = key(i);
  });
  for (const auto& [line, number] : misses.asks) *line = lines[number];
}

void StoredTable::Trained(cpu::RowUses uses, Stamp stamp) {
  Line* const lines = cache_.lines();
  bool counted = true;  // Every line is already among the dirty and the admitted.
  cpu::Pipeline(
      uses.count, [&](int64_t i) { return lines + uses.rows[i]; },
      [&](int64_t i) {
        const uint32_t at = uses.rows[i], times = uses.bounds[i + 1] - uses.bounds[i];
        Line& line = lines[at];
        line.version = stamp.version;
        line.step = stamp.step;
        line.seen = Min(line.seen + times, kMostSeen);
        if (line.state == Line::State::kDirty && line.admitted) [[likely]]
          return;
        counted = false;
        if (!line.admitted && line.seen < shape_.admit_after)
          cache_.rows().Initialize(at, cache_.keys()[at]);
      });
  if (counted) return;
  const std::lock_guard lock(training_);
  for (const uint32_t at : std::span(uses.rows, uses.count)) {
    Line& line = lines[at];
    if (line.state == Line::State::kClean) log_.SetLive(line.location, false);
    counters_.waiting_keys += line.state == Line::State::kUnseen;
    dirty_ += std::exchange(line.state, Line::State::kDirty) != Line::State::kDirty;
    if (line.admitted || line.seen < shape_.admit_after) continue;
    line.admitted = true;
    --counters_.waiting_keys;
    ++counters_.rows;
  }
}

void StoredTable::Clean(std::span<const int32_t> lines) {
  const Rows rows = cache_.rows();
  for (const bool admitted : {true, false}) {
    std::vector<int32_t> dirty;
    std::vector<Entry> entries;
    for (const int32_t i : lines) {
      const Line& line = cache_.line(i);
      if (line.state != Line::State::kDirty || line.admitted != admitted) continue;
      dirty.push_back(i);
      entries.push_back({cache_.keys()[i], line.version, line.step, line.seen});
    }
    std::function<void(int64_t, char*)> pack;
    if (admitted) pack = [&](int64_t i, char* row) { rows.Pack(dirty[i], row); };
    const std::vector<Location> locations = log_.Append(entries, pack);
    for (size_t i = 0; i < dirty.size(); ++i) {
      Line& line = cache_.line(dirty[i]);
      line.state = Line::State::kClean;
      log_.SetLive(line.location = locations[i], true);
    }
    dirty_ -= dirty.size();
  }
}

void StoredTable::Vacate(std::span<const int32_t> lines) {
  Clean(lines);
  const auto key = [&](int64_t i) { return cache_.keys()[lines[i]]; };
  index_.Each(lines.size(), key, [&](int64_t i, Index::Start) {
    Line& line = cache_.line(lines[i]);
    if (line.state == Line::State::kUnseen) index_.Erase(key(i));
    if (line.state == Line::State::kClean)
      index_.Set(key(i), Place::OfRecord(line.location, line.seen).bits);
    departures_ += std::exchange(line.state, Line::State::kFree) != Line::State::kFree;
  });
}

void StoredTable::Trim(int64_t quota) {
  while (cache_.size() > quota) {
    std::vector<int32_t> lines(std::min(kLinesPerWrite, cache_.size() - quota));
    const int64_t size = cache_.size() - lines.size();
    std::iota(lines.begin(), lines.end(), size);
    Vacate(lines);
    cache_.Truncate(size);
  }
}

void StoredTable::Flush() {
  for (int64_t first = 0; dirty_ > 0 && first < cache_.size(); first += kLinesPerWrite) {
    std::vector<int32_t> lines(std::min(kLinesPerWrite, cache_.size() - first));
    std::iota(lines.begin(), lines.end(), first);
    Clean(lines);
  }
}

}  // namespace tbe::store
