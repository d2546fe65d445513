// Memory straight from the system, so that it grows without copying and really is given back.
#pragma once

#include <cstdint>
#include <utility>

namespace tbe::store {

// Starts as zeros.
class Pages {
 public:
  Pages() = default;
  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Pages();

  template <class T = char>
  T* As() const {
    return static_cast<T*>(data_);
  }
  int64_t bytes() const { return bytes_; }

  // Makes room for at least `bytes`. The contents stay, but may move.
  void Grow(int64_t bytes);
  // Gives back the memory of the whole pages in [begin, end), whose contents are then lost.
  void Release(int64_t begin, int64_t end);

 private:
  void* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace tbe::store
