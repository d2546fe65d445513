#include "xla_ffi/cpu/sort.h"

#include <algorithm>
#include <bit>
#include <span>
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

struct Digit {
  int shift;
  uint32_t mask;

  uint32_t Of(Entry entry) const { return entry.row >> shift & mask; }
};

// Counts a digit's values and, if kNextToo, those of the next one in the counters that follow. Also
// asks for `room`, which is as long as `entries` and is about to be written out of order.
template <bool kNextToo>
void Count(std::span<const Entry> entries, Digit digit, uint32_t* counters, const Entry* room) {
  const Digit next{digit.shift + std::countr_one(digit.mask), digit.mask};
  uint32_t* const next_counters = counters + digit.mask + 1;
  for (const Entry entry : entries) {
    __builtin_prefetch(room++, 1);
    ++counters[digit.Of(entry)];
    if constexpr (kNextToo) ++next_counters[next.Of(entry)];
  }
}

// Turns each part's count of each value into the place of its first.
TBE_INLINE void ToPlaces(uint32_t* counters, uint32_t buckets, int64_t parts) {
  uint32_t next = 0;
#pragma GCC unroll 4
  for (uint32_t value = 0; value < buckets; ++value) {
    for (int64_t part = 0; part < parts; ++part)
      next += std::exchange(counters[part * buckets + value], next);
  }
}

void Scatter(std::span<const Entry> entries, Digit digit, uint32_t* places, Entry* out) {
#pragma GCC unroll 4
  for (const Entry entry : entries) out[places[digit.Of(entry)]++] = entry;
}

}  // namespace

Entry* SortByRow(Entry* entries, Entry* spare, int64_t count, uint32_t largest,
                 const Threads& threads) {
  if (count <= kInsertionSortLimit) {
    InsertionSort(entries, count);
    return entries;
  }
  if (std::ranges::is_sorted(entries, entries + count, {}, &Entry::row))
    return entries;  // As compacted rows are.
  const int key_bits = std::bit_width(largest | 1);
  const int most_bits = std::min<int>(std::bit_width(static_cast<uint64_t>(count)), kMostDigitBits);
  const int passes = (key_bits + most_bits - 1) / most_bits;
  const int bits = (key_bits + passes - 1) / passes;
  const uint32_t buckets = 1u << bits;
  const int64_t step = (count + threads.count() - 1) / threads.count();
  const int64_t parts = (count + step - 1) / step;
  std::vector<uint32_t> counters(std::max<int64_t>(parts, 2) * buckets);
  const auto each_part = [&](auto fn) {
    if (parts == 1) return fn(0, count);
    threads.RunSlices(count, step, fn);
  };
  for (int pass = 0; pass < passes; ++pass) {
    const Digit digit{pass * bits, buckets - 1};
    // With one part, counts do not depend on the order, so an even pass also counts for the next.
    const bool counted = parts == 1 && pass % 2 == 1;
    uint32_t* const places = &counters[counted ? buckets : 0];
    if (!counted) {
      const auto count_part = parts == 1 && pass + 1 < passes ? Count<true> : Count<false>;
      if (pass > 0) std::ranges::fill(counters, 0);
      each_part([&](int64_t begin, int64_t end) {
        count_part({entries + begin, entries + end}, digit, places + begin / step * buckets,
                   spare + begin);
      });
    }
    parts == 1 ? ToPlaces(places, buckets, 1) : ToPlaces(places, buckets, parts);
    each_part([&](int64_t begin, int64_t end) {
      Scatter({entries + begin, entries + end}, digit, places + begin / step * buckets, spare);
    });
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace tbe::cpu
