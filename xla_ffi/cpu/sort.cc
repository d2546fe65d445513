#include "xla_ffi/cpu/sort.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

namespace tbe::cpu {
namespace {

constexpr int kMostDigitBits = 11;  // More buckets than this overflow the cache.
constexpr int64_t kInsertionSortLimit = 24;

void InsertionSort(Entry* entries, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    const Entry entry = entries[i];
    int64_t j = i;
    for (; j > 0 && entries[j - 1].row > entry.row; --j) entries[j] = entries[j - 1];
    entries[j] = entry;
  }
}

}  // namespace

Entry* SortByRow(Entry* entries, Entry* spare, int64_t count, uint32_t largest,
                 const Threads& threads) {
  if (count <= kInsertionSortLimit) {
    InsertionSort(entries, count);
    return entries;
  }
  const int key_bits = std::bit_width(largest | 1);
  const int most_bits = std::min<int>(std::bit_width(static_cast<uint64_t>(count)), kMostDigitBits);
  const int passes = (key_bits + most_bits - 1) / most_bits;
  const int bits = (key_bits + passes - 1) / passes;
  const uint32_t buckets = 1u << bits;
  const int64_t step = (count + threads.count() - 1) / threads.count();
  const int64_t parts = (count + step - 1) / step;
  std::vector<uint32_t> places(parts * buckets);
  for (int shift = 0; shift < key_bits; shift += bits) {
    // Calls fn(entry, its part's counter for its digit).
    const auto each = [&](auto fn) {
      threads.RunSlices(count, step, [&, shift](int64_t begin, int64_t end) {
        uint32_t* const counters = &places[begin / step * buckets];
        const uint32_t mask = buckets - 1;
        const int by = shift;
        for (const Entry *at = entries + begin, *stop = entries + end; at < stop; ++at) {
          fn(*at, counters[at->row >> by & mask]);
        }
      });
    };
    std::ranges::fill(places, 0);
    each([](const Entry&, uint32_t& counter) { ++counter; });
    uint32_t next = 0;
    for (uint32_t digit = 0; digit < buckets; ++digit) {
      for (int64_t part = 0; part < parts; ++part) {
        next += std::exchange(places[part * buckets + digit], next);
      }
    }
    each([spare](const Entry& entry, uint32_t& place) { spare[place++] = entry; });
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace tbe::cpu
