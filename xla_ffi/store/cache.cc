#include "xla_ffi/store/cache.h"

#include <algorithm>

#include "xla_ffi/common/layout.h"

namespace tbe::store {

// Calls fn(pages, their bytes for each line).
template <class Fn>
void Cache::EachArray(Fn&& fn) {
  fn(lines_, int64_t{sizeof(Line)});
  fn(keys_, int64_t{sizeof(uint64_t)});
  for (int p = 0; p < kParts; ++p) fn(parts_[p], shape_.part_bytes[p]);
}

Rows Cache::rows() const {
  Rows rows{&shape_, {}};
  for (int p = 0; p < kParts; ++p) rows.parts[p] = parts_[p].As();
  return rows;
}

std::vector<int32_t> Cache::Choose(int64_t count, int64_t quota) {
  std::vector<int32_t> chosen;
  chosen.reserve(count);
  const int64_t reused = count - std::clamp<int64_t>(quota - size_, 0, count);
  // The clock stops after a whole turn that met only lines in use.
  for (int64_t in_use = 0; std::ssize(chosen) < reused && in_use < size_; ++hand_) {
    if (hand_ >= size_) hand_ = 0;
    uint32_t& stamp = line(hand_).stamp;
    in_use = (stamp & ~3u) == call_ ? in_use + 1 : 0;
    if (in_use > 0) continue;
    if (stamp & 3) {
      --stamp;
    } else {
      stamp = call_;
      chosen.push_back(static_cast<int32_t>(hand_));
    }
  }
  const int64_t size = size_ + count - std::ssize(chosen);
  if (size > kMaxCount) throw std::bad_alloc();
  if (size > capacity_) {
    const int64_t capacity = size + size / 4;
    EachArray([&](Pages& pages, int64_t each) { pages.Grow(capacity * each); });
    capacity_ = capacity;
  }
  for (; size_ < size; ++size_) {
    line(size_) = {};
    line(size_).stamp = call_;
    chosen.push_back(static_cast<int32_t>(size_));
  }
  return chosen;
}

void Cache::Truncate(int64_t size) {
  size_ = size;
  EachArray([&](Pages& pages, int64_t each) { pages.Release(size * each, pages.bytes()); });
}

}  // namespace tbe::store
