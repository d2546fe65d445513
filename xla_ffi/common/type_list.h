// Turns a number chosen at run time into a type, once, at a kernel's entry.
#pragma once

#include "xla_ffi/common/lanes.h"

namespace tbe {

template <class... Types>
struct TypeList {
  static constexpr int kSize = sizeof...(Types);
};

// Returns fn(T{}) for the list's type number `index`, which must be in range.
#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class First, class... Rest, class Fn>
TBE_INLINE auto Visit(TypeList<First, Rest...>, int index, Fn&& fn) {
  if constexpr (sizeof...(Rest) > 0) {
    if (index != 0) return Visit(TypeList<Rest...>{}, index - 1, fn);
  }
  return fn(First{});
}

}  // namespace tbe
