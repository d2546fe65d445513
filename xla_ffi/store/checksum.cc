#include "xla_ffi/store/checksum.h"

#include <array>
#include <bit>
#include <utility>

#include "xla_ffi/common/lanes.h"

namespace tbe::store {
namespace {

static_assert(std::endian::native == std::endian::little, "the store's files are little-endian");

// kRemainders[k][b] is the effect of byte b followed by k zero bytes.
constexpr auto kRemainders = [] {
  std::array<std::array<uint32_t, 256>, 8> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (auto& row : table) {
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82f63b78u;
      row[byte] = crc;
    }
  }
  return table;
}();

uint32_t AddWords(uint32_t crc, const uint8_t* data, int64_t words) {
  for (int64_t i = 0; i < words; ++i) {
    const uint64_t word = Read<uint64_t>(data + 8 * i) ^ std::exchange(crc, 0);
    for (int k = 0; k < 8; ++k) crc ^= kRemainders[7 - k][word >> 8 * k & 0xff];
  }
  return crc;
}

#if defined(__x86_64__)
__attribute__((target("sse4.2"))) uint32_t AddWordsSse(uint32_t crc, const uint8_t* data,
                                                       int64_t words) {
  uint64_t wide = crc;
  for (int64_t i = 0; i < words; ++i) wide = _mm_crc32_u64(wide, Read<uint64_t>(data + 8 * i));
  return static_cast<uint32_t>(wide);
}
#endif

}  // namespace

uint32_t Checksum(uint32_t before, const void* data, int64_t bytes) {
  auto* add_words = AddWords;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) add_words = AddWordsSse;
#endif
  const auto* const first = static_cast<const uint8_t*>(data);
  uint32_t crc = add_words(~before, first, bytes / 8);
  for (int64_t i = bytes / 8 * 8; i < bytes; ++i)
    crc = crc >> 8 ^ kRemainders[0][(crc ^ first[i]) & 0xff];
  return ~crc;
}

}  // namespace tbe::store
