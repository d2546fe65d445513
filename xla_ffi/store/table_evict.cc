// StoredTable::Evict. It works from the log's entries, in a bit of memory for each.
#include <algorithm>

#include "xla_ffi/store/table.h"

namespace tbe::store {
namespace {

// Rows with the lowest go first. No two keys have the same.
using Rank = __uint128_t;

Rank RankOf(const Entry& entry) {
  return static_cast<Rank>(uint64_t{entry.step} << 32 | entry.seen) << 64 | entry.key;
}

// The rank that has `below` others under it, of those that each(fn) passes to fn. Every pass fixes
// 16 more of its bits, until the ranks that start so are few enough to sort.
template <class Each>
Rank Select(int64_t below, int64_t count, Each&& each) {
  constexpr int64_t kMostSorted = 1 << 20;
  Rank prefix = 0, mask = 0;
  for (int shift = 112; count > kMostSorted; shift -= 16) {
    std::vector<int64_t> counts(1 << 16);
    each([&](Rank rank) { counts[rank >> shift & 0xffff] += (rank & mask) == prefix; });
    size_t digit = 0;
    while (below >= counts[digit]) below -= counts[digit++];
    count = counts[digit];
    prefix |= Rank{digit} << shift;
    mask |= Rank{0xffff} << shift;
  }
  std::vector<Rank> ranks;
  each([&](Rank rank) {
    if ((rank & mask) == prefix) ranks.push_back(rank);
  });
  std::nth_element(ranks.begin(), ranks.begin() + below, ranks.end());
  return ranks[below];
}

}  // namespace

int64_t StoredTable::Evict(const Eviction& eviction) {
  Flush();
  const Segments& segments = log_.segments();
  const auto passes = [&](const Entry& entry) {
    return entry.step >= eviction.oldest_step && entry.seen >= eviction.least_seen;
  };
  const auto each_passing = [&](auto fn) {
    EachLive(segments, true, [&](const Entry& entry, Location) {
      if (passes(entry)) fn(RankOf(entry));
    });
  };
  int64_t passing = 0;
  each_passing([&](Rank) { ++passing; });
  Rank least = 0;
  if (passing > eviction.most_rows) {
    least = eviction.most_rows == 0 ? ~Rank{0}
                                    : Select(passing - eviction.most_rows, passing, each_passing);
  }

  const int64_t oldest_waiting = eviction.oldest_waiting.value_or(least >> 96);
  std::vector<std::vector<bool>> doomed;
  for (const Segment& segment : segments) doomed.emplace_back(segment.records);
  bool any = false;
  for (const bool with_rows : {false, true}) {
    EachLive(segments, with_rows, [&](const Entry& entry, Location location) {
      const bool young = with_rows ? RankOf(entry) >= least : entry.step >= oldest_waiting;
      if (!passes(entry) || !young) doomed[SegmentOf(location)][RecordOf(location)] = any = true;
    });
  }
  if (!any) return 0;

  // Nothing has changed so far, and nothing can fail from here on.
  const int64_t before = counters_.rows;
  index_.EraseIf([&](uint64_t value) {
    const Place place{value};
    if (place.cached() && cache_.line(place.line()).state == Line::State::kUnseen) return false;
    const Location location =
        place.cached() ? cache_.line(place.line()).location : place.location();
    if (!doomed[SegmentOf(location)][RecordOf(location)]) return false;
    Forget(place);
    return true;
  });
  return before - counters_.rows;
}

}  // namespace tbe::store
