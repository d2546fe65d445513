// The user's choice about huge pages.
#pragma once

#include <cstdlib>
#include <cstring>

namespace tbe {

inline bool HugePagesAllowed() {
  static const bool allowed = [] {
    const char* setting = std::getenv("JAX_TBE_HUGE_PAGES");
    return !setting || std::strcmp(setting, "0") != 0;
  }();
  return allowed;
}

}  // namespace tbe
