#include "xla_ffi/cpu/memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <unordered_map>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace tbe::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kMostKeptScratch = 256 << 20;

// A buffer is moved on its third use, so that one made anew for each step is left alone. XLA does
// not say when a buffer is freed and its address reused, so the request is repeated now and then;
// it is cheap when there is nothing to move.
constexpr int64_t kUsesBeforeMove = 3;
constexpr int64_t kUsesBetweenMoves = 128;
constexpr size_t kMostTrackedBuffers = 1 << 16;

// Advice is only a hint: where the kernel refuses it, pages stay as they are.
void Advise([[maybe_unused]] const void* data, [[maybe_unused]] int64_t bytes,
            [[maybe_unused]] bool move_now) {
#if defined(__linux__)
  static const bool enabled = [] {
    const char* setting = std::getenv("JAX_TBE_HUGE_PAGES");
    return !setting || std::strcmp(setting, "0") != 0;
  }();
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, Linux 6.1; older C libraries lack the name.
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (!enabled || begin >= end) return;
  madvise(reinterpret_cast<void*>(begin), end - begin, move_now ? kCollapse : MADV_HUGEPAGE);
#endif
}

}  // namespace

void AdviseFresh(void* data, int64_t bytes) {
  if (bytes >= 2 * kHugePage) Advise(data, bytes, false);
}

void AdviseReused(const void* data, int64_t bytes) {
  if (bytes < 2 * kHugePage) return;
  static std::mutex mutex;
  static auto& uses = *new std::unordered_map<uint64_t, int64_t>;
  std::unique_lock lock(mutex);
  if (uses.size() >= kMostTrackedBuffers) uses.clear();
  const int64_t use = ++uses[Mix(reinterpret_cast<uintptr_t>(data), bytes)];
  lock.unlock();
  if (use % kUsesBetweenMoves == kUsesBeforeMove) Advise(data, bytes, true);
}

void Zero(void* data, int64_t bytes, const Threads& threads) {
  AdviseFresh(data, bytes);
  // Slices end on huge-page boundaries, so that no two threads fault on one page.
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) % kHugePage);
  threads.For(bytes).RunSlices(
      bytes ? lead + bytes : 0, kHugePage, [&](int64_t begin, int64_t end) {
        begin = std::max(begin, lead);
        std::memset(static_cast<char*>(data) + (begin - lead), 0, end - begin);
      });
}

void Fill(void* data, Format format, int64_t begin, int64_t end, float value) {
  VisitFormat(format, [&]<class Codec>(Codec) {
    auto* elements = static_cast<typename Codec::Stored*>(data);
    std::fill(elements + begin, elements + end, Codec::template Encode<1>(value));
  });
}

Scratch::Scratch(int64_t bytes) {
  SwapWithKept(block_);
  if (block_.bytes >= bytes) return;
  block_.data.reset();
  block_ = {std::unique_ptr<char[]>(new char[bytes]), bytes};
  AdviseFresh(block_.data.get(), bytes);
}

Scratch::~Scratch() {
  if (block_.bytes <= kMostKeptScratch) SwapWithKept(block_);
}

void Scratch::SwapWithKept(Block& block) {
  static std::mutex mutex;
  static auto& kept = *new Block;
  const std::lock_guard lock(mutex);
  std::swap(block, kept);
}

}  // namespace tbe::cpu
