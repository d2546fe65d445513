#include "xla_ffi/store/index.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <random>

#include "xla_ffi/cpu/pipeline.h"

namespace tbe::store {
namespace {

// Shares of the cells in use.
constexpr double kMostLoad = 0.8, kFreshLoad = 0.57;
constexpr int64_t kLeastCells = 256, kMovedAtOnce = 1024, kApart = 8, kMostBytesPerKey = 31;

}  // namespace

uint64_t RandomWord() {
  static const uint64_t seed = [] {
    std::random_device device;
    return uint64_t{device()} << 32 | device();
  }();
  static std::atomic<uint64_t> calls;
  // The process's number keeps forked children apart.
  return Mix(Mix(seed, getpid()), calls++);
}

// The value of `key` in a group, or 0.
template <bool kAvx2>
TBE_INLINE uint64_t Index::Match(const Cell* group, uint64_t key) {
  if constexpr (kAvx2) {
    using Words = Vector<uint64_t, kGroup>;
    using Half = Vector<uint64_t, kGroup / 2>;
    Words a, b;
    std::memcpy(&a, group, sizeof a);
    std::memcpy(&b, group + 2, sizeof b);
    const Words found = Words{a[1], b[1], a[3], b[3]} & (Words{a[0], b[0], a[2], b[2]} == key);
    const Half half = Half{found[0], found[1]} | Half{found[2], found[3]};
    return half[0] | half[1];
  }
  uint64_t value = 0;
#pragma GCC unroll 4
  for (int c = 0; c < kGroup; ++c) value |= group[c].value & -uint64_t{group[c].key == key};
  return value;
}

// Each round searches one more group for every key that is left. No branch depends on a cell, so
// many groups are on their way from memory at once.
template <bool kAvx2>
TBE_INLINE void Index::FindBlock(std::span<const uint64_t> keys, uint64_t* __restrict values,
                                 Start* __restrict groups) const {
  int32_t places[kBlock];
  int64_t left = 0;
  const auto search = [&](int64_t count, auto place, auto group_of) TBE_LAMBDA {
    cpu::Pipeline(
        count, [&](int64_t s) TBE_LAMBDA { return groups[place(s)] = group_of(place(s)); },
        [&](int64_t s) TBE_LAMBDA {
          const int64_t i = place(s);
          const uint64_t value = values[i] = Match<kAvx2>(groups[i], keys[i]);
          places[left] = static_cast<int32_t>(i);
          left += (value == 0) & (groups[i][kGroup - 1].value != 0);
        });
  };
  search(keys.size(), std::identity(), [&](int64_t i) { return StartOf(keys[i]); });
  while (const int64_t count = std::exchange(left, 0)) {
    search(
        count, [&](int64_t s) { return places[s]; },
        [&](int64_t i) { return NextGroup(groups[i]); });
  }
}

void Index::FindAll(std::span<const uint64_t> keys, uint64_t* values, Start* starts) const {
  if (capacity_ == 0) {
    if (starts) std::fill_n(starts, keys.size(), nullptr);
    return void(std::fill_n(values, keys.size(), 0));
  }
  Start unwanted[kBlock];
  for (size_t first = 0; first < keys.size(); first += kBlock) {
    const auto block = keys.subspan(first, std::min(kBlock, keys.size() - first));
    Start* const groups = starts ? starts + first : unwanted;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) {
      [&]() __attribute__((target("avx2"))) { FindBlock<true>(block, values + first, groups); }();
      continue;
    }
#endif
    FindBlock<false>(block, values + first, groups);
  }
}

std::vector<uint64_t> Index::FindAll(std::span<const uint64_t> keys) const {
  std::vector<uint64_t> values(keys.size());
  FindAll(keys, values.data());
  return values;
}

bool Index::HasRoom(int64_t more) const { return size_ + more <= kMostLoad * capacity_; }

void Index::Reserve(int64_t more) {
  if (!HasRoom(more)) Rebuild(size_ + more);
}

void Index::Shrink() {
  try {
    if (capacity_ > kLeastCells && bytes() > kMostBytesPerKey * size_) Rebuild(size_);
  } catch (const std::bad_alloc&) {  // It stays as it is.
  }
}

// The old cells are given back as the new ones are first touched, so the two never add up.
void Index::Rebuild(int64_t keys) {
  const int64_t capacity = std::max<int64_t>(keys / kFreshLoad, kLeastCells) & -kGroup;
  Pages old;
  old.Grow(capacity * sizeof(Cell));
  std::swap(old, pages_);
  const int64_t old_capacity = std::exchange(capacity_, capacity), step = 1 << 18;
  for (int64_t begin = 0; begin < old_capacity; begin += step) {
    const int64_t end = std::min(begin + step, old_capacity);
    for (int64_t first = begin; first < end; first += kMovedAtOnce) {
      Cell used[kMovedAtOnce];
      int64_t count = 0;
      for (const Cell& cell : std::span(old.As<Cell>() + first, Min(kMovedAtOnce, end - first))) {
        used[count] = cell;
        count += cell.value != 0;
      }
      // Neighbours would each wait for the other's write to the same group.
      for (int64_t lane = 0; lane < kApart; ++lane) {
        for (int64_t i = lane; i < count; i += kApart)
          *Probe(used[i].key, StartOf(used[i].key)) = used[i];
      }
    }
    old.Release(begin * sizeof(Cell), end * sizeof(Cell));
  }
}

// Later cells move back into the hole, unless that would put them before their homes.
void Index::Erase(uint64_t key) {
  if (Find(key) == 0) return;
  Cell* const cells = pages_.As<Cell>();
  int64_t hole = Probe(key, StartOf(key)) - cells;
  const auto gap = [&](int64_t from, int64_t to) { return to - from + (to < from) * capacity_; };
  for (int64_t at = Next(hole); cells[at].value != 0; at = Next(at)) {
    if (gap(Home(cells[at].key), at) < gap(hole, at)) continue;
    cells[hole] = cells[at];
    hole = at;
  }
  cells[hole] = {};
  --size_;
}

// Its cells hold only places, a quarter of an Index's size, so a batch's stay in the CPU's cache.
std::vector<int32_t> FirstPlaces(std::span<const uint64_t> keys) {
  static const uint64_t salt = RandomWord();
  std::vector<int32_t> firsts(keys.size()), cells(std::bit_ceil(2 * keys.size()), -1);
  const uint64_t mask = cells.size() - 1;
  for (size_t i = 0; i < keys.size(); ++i) {
    uint64_t at = Mix(salt, keys[i]) & mask;
    while (cells[at] >= 0 && keys[cells[at]] != keys[i]) at = (at + 1) & mask;
    if (cells[at] < 0) cells[at] = static_cast<int32_t>(i);
    firsts[i] = cells[at];
  }
  return firsts;
}

}  // namespace tbe::store
