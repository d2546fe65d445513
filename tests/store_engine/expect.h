// Assertions and random choices.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <random>

#include "xla_ffi/common/text.h"

namespace tbe::store::test {

inline std::string running;  // The test and its seed.

[[noreturn]] inline void Failed(const char* file, int line, const std::string& what) {
  std::fprintf(stderr, "FAILED %s\n%s:%d: %s\n", running.c_str(), file, line, what.c_str());
  std::_Exit(1);
}

#define EXPECT(condition, ...) \
  ((condition) ? void()        \
               : Failed(__FILE__, __LINE__, Text(#condition __VA_OPT__(, ": ", __VA_ARGS__))))

// The message of what fn throws, or "" if it returns.
template <class Exception, class Fn>
std::string Thrown(Fn&& fn) {
  try {
    fn();
  } catch (const Exception& error) {
    return error.what();
  }
  return "";
}

inline bool Has(const std::string& text, const char* part) { return text.find(part) != text.npos; }

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t Word() { return engine_(); }
  int64_t Below(int64_t end) { return Word() % end; }
  bool OneIn(int64_t count) { return Below(count) == 0; }
  int64_t Among(std::initializer_list<int64_t> all) { return all.begin()[Below(all.size())]; }

 private:
  std::mt19937_64 engine_;
};

}  // namespace tbe::store::test
