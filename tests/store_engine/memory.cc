#include "tests/store_engine/memory.h"

#include <cstdlib>

[[gnu::noinline]] void* operator new(size_t bytes) {
  using namespace tbe::store::test::memory;
  if (counting && fails_at > 0 && --fails_at == 0) {
    ++injected;
    throw std::bad_alloc();
  }
  return std::malloc(bytes);
}

[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return std::malloc(bytes);
}

[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, size_t) noexcept { std::free(data); }
