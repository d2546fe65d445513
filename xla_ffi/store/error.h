// What the store throws, beside std::invalid_argument and std::bad_alloc.
#pragma once

#include <stdexcept>

#include "xla_ffi/common/text.h"

namespace tbe::store {

// Python's `tbe.ssd.StoreError`.
struct Error : std::runtime_error {
  explicit Error(const std::string& message, int code = 0) : runtime_error(message), code(code) {}
  int code;  // An errno, or 0.
};

// Python's `tbe.BadValueError`.
struct BadValue : std::runtime_error {
  using runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void Damaged(const std::string& path, const Parts&... how) {
  throw Error(Text(path, " is damaged: ", how..., ". Restore a snapshot or a backup"));
}

}  // namespace tbe::store
