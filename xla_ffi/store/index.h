// A hash map from 64-bit keys to nonzero 64-bit values, in 20 to 32 bytes a key.
#pragma once

#include <bit>
#include <span>
#include <vector>

#include "xla_ffi/common/formats.h"
#include "xla_ffi/store/pages.h"

namespace tbe::store {

// Unpredictable, and different in each call.
uint64_t RandomWord();

class Index {
  struct Cell {
    uint64_t key, value;
  };

 public:
  // Where a search for a key may start, until the next Erase or Reserve.
  using Start = Cell*;

  int64_t size() const { return size_; }
  int64_t bytes() const { return pages_.bytes(); }

  // 0 if the key is absent.
  uint64_t Find(uint64_t key) const { return Find(key, StartOf(key)); }
  uint64_t Find(uint64_t key, Start start) const { return start ? Probe(key, start)->value : 0; }
  // The same for many keys, several times faster.
  void FindAll(std::span<const uint64_t> keys, uint64_t* values, Start* starts = nullptr) const;
  std::vector<uint64_t> FindAll(std::span<const uint64_t> keys) const;

  bool HasRoom(int64_t more) const;
  // Makes room for `more` new keys.
  void Reserve(int64_t more);
  // Returns the old value, or 0. There must be room if the key is new.
  uint64_t Set(uint64_t key, uint64_t value) { return Set(key, value, StartOf(key)); }
  uint64_t Set(uint64_t key, uint64_t value, Start start) {
    Cell* const cell = Probe(key, start);
    size_ += cell->value == 0;
    cell->key = key;
    return std::exchange(cell->value, value);
  }
  void Erase(uint64_t key);
  // Erases each key for which goes(value) is true, and gives back what that leaves unused.
  template <class Goes>
  void EraseIf(Goes&& goes) {
    const Cell* const cells = pages_.As<Cell>();
    for (int64_t at = 0; at < capacity_; ++at) {
      while (cells[at].value != 0 && goes(cells[at].value)) Erase(cells[at].key);
    }
    Shrink();
  }

  // Calls fn(i, start) for each i in [0, count), with the cells that a search for key(i) meets
  // already in the CPU's cache.
  template <class Key, class Fn>
  TBE_INLINE void Each(int64_t count, Key&& key, Fn&& fn) const {
    constexpr int64_t kStep = 1024;
    uint64_t keys[kStep], unused[kStep];
    Start starts[kStep];
    for (int64_t first = 0; first < count; first += kStep) {
      const int64_t size = Min(kStep, count - first);
      for (int64_t i = 0; i < size; ++i) keys[i] = key(first + i);
      FindAll({keys, keys + size}, unused, starts);
      for (int64_t i = 0; i < size; ++i) fn(first + i, starts[i]);
    }
  }

 private:
  static constexpr int kGroup = 4;  // The cells of a cache line. A search starts at the first.
  static constexpr size_t kBlock = 4096;

  // Rises with the hash whatever the capacity, so a rebuild reads and writes in order.
  int64_t Home(uint64_t key) const {
    return static_cast<int64_t>(static_cast<__uint128_t>(Mix(salt_, key)) * capacity_ >> 64) &
           -kGroup;
  }
  int64_t Next(int64_t at) const { return at + 1 == capacity_ ? 0 : at + 1; }
  Start StartOf(uint64_t key) const { return pages_.As<Cell>() + Home(key); }
  Start NextGroup(Start group) const {
    Cell* const cells = pages_.As<Cell>();
    return group + kGroup == cells + capacity_ ? cells : group + kGroup;
  }
  // The key's cell, or the empty one where it belongs. Which of a group's that is would be hard to
  // predict.
  Cell* Probe(uint64_t key, Start group) const {
    for (;; group = NextGroup(group)) {
      unsigned ends = 0;
#pragma GCC unroll 4
      for (int c = 0; c < kGroup; ++c) ends |= ((group[c].key == key) | (group[c].value == 0)) << c;
      if (ends) return group + std::countr_zero(ends);
    }
  }
  template <bool kAvx2>
  static uint64_t Match(const Cell* group, uint64_t key);
  template <bool kAvx2>
  void FindBlock(std::span<const uint64_t> keys, uint64_t* values, Start* groups) const;
  void Rebuild(int64_t keys);
  void Shrink();

  Pages pages_;
  int64_t capacity_ = 0, size_ = 0;
  uint64_t salt_ = RandomWord();  // So that no set of keys is always slow.
};

// For each key, the place of the first that equals it.
std::vector<int32_t> FirstPlaces(std::span<const uint64_t> keys);

}  // namespace tbe::store
