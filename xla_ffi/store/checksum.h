// CRC-32C.
#pragma once

#include <cstdint>

namespace tbe::store {

// The checksum of some bytes whose checksum is `before` (0 for none), followed by these.
uint32_t Checksum(uint32_t before, const void* data, int64_t bytes);

}  // namespace tbe::store
