// Building messages.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace tbe {

template <class... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Throws unless `condition` holds. Handlers turn the exception into an XLA error.
template <class... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) [[unlikely]]
    throw std::invalid_argument(Text(message...));
}

}  // namespace tbe
