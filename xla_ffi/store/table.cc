// StoredTable's calls that pass the cache by. table_cache.cc has the rest.
#include "xla_ffi/store/table.h"

#include <algorithm>

#include "xla_ffi/store/error.h"

namespace tbe::store {

StoredTable::StoredTable(const Shape& shape, const std::string& directory, Segments segments)
    : shape_(shape), cache_(shape_), log_(directory, shape.row_bytes(), std::move(segments)) {
  const Segments& all = log_.segments();
  for (const Segment& segment : all) Census(segment.has_rows()) += segment.live;
  index_.Reserve(counters_.rows + counters_.waiting_keys);
  for (size_t s = 0; s < all.size(); ++s) {
    const std::vector<Entry> entries = all[s].ReadEntries();
    index_.Each(
        entries.size(), [&](int64_t r) { return all[s].IsLive(r) ? entries[r].key : 0; },
        [&](int64_t r, Index::Start start) {
          if (!all[s].IsLive(r)) return;
          const Entry& entry = entries[r];
          if (index_.Set(entry.key, Place::OfRecord(s << kRecordBits | r, entry.seen).bits, start))
            Damaged(all[s].files->keys_path, "key ", entry.key, " is live twice");
        });
  }
}

int64_t StoredTable::needed_bytes() const {
  return counters_.rows * (shape_.row_bytes() + sizeof(uint32_t)) +
         (counters_.rows + counters_.waiting_keys) * sizeof(Entry);
}

void StoredTable::Forget(Place place) {
  if (place.stored()) {
    --Census(log_.HasRow(place.location()));
    log_.SetLive(place.location(), false);
  } else if (place.cached()) {
    Line& line = cache_.line(place.line());
    if (line.state != Line::State::kUnseen) --Census(line.admitted);
    if (line.state == Line::State::kClean) log_.SetLive(line.location, false);
    dirty_ -= line.state == Line::State::kDirty;
    ++departures_;
    line = {};
  }
}

void StoredTable::Read(std::span<const uint64_t> keys, Rows out, bool* found,
                       const cpu::Threads& threads) {
  std::vector<Wanted> wanted;
  wanted.reserve(keys.size());
  std::vector<char> packed(shape_.row_bytes());
  const Rows cached = cache_.rows();
  const std::vector<uint64_t> places = index_.FindAll(keys);
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    const Place place{places[i]};
    found[i] = place.cached() ? cache_.line(place.line()).admitted : HasStoredRow(place);
    if (!found[i]) {
      out.Initialize(i, keys[i]);
    } else if (place.stored()) {
      wanted.push_back({place.location(), keys[i], i});
    } else {
      cached.Pack(place.line(), packed.data());
      out.Unpack(i, packed.data());
    }
  }
  ReadRows(log_.segments(), wanted, out, threads);
  counters_.rows_read += wanted.size();
}

void StoredTable::Write(std::span<const Entry> entries, const Rows* rows) {
  const auto key = [&](int64_t i) { return entries[i].key; };
  if (!index_.HasRoom(entries.size())) {
    std::vector<uint64_t> keys(entries.size());
    std::ranges::transform(entries, keys.begin(), &Entry::key);
    index_.Reserve(std::ranges::count(index_.FindAll(keys), 0u));
  }
  std::function<void(int64_t, char*)> pack;
  if (rows) pack = [&](int64_t i, char* row) { rows->Pack(i, row); };
  std::vector<Place> replaced(entries.size());
  const std::vector<Location> locations = log_.Append(entries, pack);
  index_.Each(entries.size(), key, [&](int64_t i, Index::Start start) {
    replaced[i] = {index_.Set(key(i), Place::OfRecord(locations[i], entries[i].seen).bits, start)};
    log_.SetLive(locations[i], true);
  });
  Census(rows != nullptr) += entries.size();
  for (const Place place : replaced) Forget(place);  // Apart, so that their cache misses overlap.
}

std::vector<Location> StoredTable::Locate(std::span<const uint64_t> keys) {
  std::vector<Location> locations;
  for (const uint64_t bits : index_.FindAll(keys)) {
    if (const Place place{bits}; HasStoredRow(place)) locations.push_back(place.location());
  }
  std::ranges::sort(locations);
  locations.erase(std::unique(locations.begin(), locations.end()), locations.end());
  counters_.rows_prefetched += locations.size();
  return locations;
}

void StoredTable::Relocate(std::span<const Entry> entries, std::span<const Location> from,
                           Location to) {
  index_.Each(
      entries.size(), [&](int64_t i) { return entries[i].key; },
      [&](int64_t i, Index::Start start) {
        if (!log_.IsLive(from[i])) return;
        log_.SetLive(from[i], false);
        log_.SetLive(to + i, true);
        if (const Place place{index_.Find(entries[i].key, start)}; place.cached()) {
          cache_.line(place.line()).location = to + i;
        } else {
          index_.Set(entries[i].key, Place::OfRecord(to + i, place.seen()).bits, start);
        }
      });
}

}  // namespace tbe::store
