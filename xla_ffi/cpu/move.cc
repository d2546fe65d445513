// The call that copies segments. Work is cut by output bytes, so one large segment uses all
// threads.
#include <algorithm>

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/ops.h"

namespace tbe::cpu {
namespace {

constexpr int64_t kSliceBytes = 256 << 10;

// From one feature to the next, each field of a request's segment grows by a fixed step.
void ListAdSegments(const Ruler ruler, const Ads ads, Segment* segments) {
  for (int64_t f = 0; f < std::min<int64_t>(ads.features, 2); ++f) {
    for (int64_t r = 0; r < ruler.count; ++r)
      segments[f * ruler.count + r] = ads.SegmentOf(ruler, f, r);
  }
  const int64_t feature_bytes = ruler.count * sizeof(Segment);
  char* const first = reinterpret_cast<char*>(segments);
  for (int64_t f = 2; f < ads.features; ++f) {
    char* __restrict const out = first + f * feature_bytes;
    for (int64_t at = 0; at < feature_bytes; at += sizeof(uint32_t)) {
      Write(out + at, 2 * Read<uint32_t>(out + at - feature_bytes) -
                          Read<uint32_t>(out + at - 2 * feature_bytes));
    }
  }
  segments[ads.features * ruler.count] = ads.SegmentOf(ruler, ads.features, 0);
}

// Also works out an ad batch's segments, which are valid if its ruler is.
FaultKey Check(const Move move, Segment* ad_segments, const Threads& threads) {
  for (int64_t i = 0; i < move.ruler.count; ++i) {
    if (!move.ruler.IsValid(i)) return MakeFault(move.ruler.name, i);
  }
  if (move.ads.present) ListAdSegments(move.ruler, move.ads, ad_segments);
  for (int64_t s = 0; !move.ads.present && s < move.segment_count; ++s) {
    if (!move.SegmentIsValid(s)) return MakeFault(MoveFault::kSegment, s);
  }
  if (!move.jagged) return kNoFault;
  FirstFault fault;
  threads.For(8 * move.out_units)
      .RunSlices(move.out_units, kSliceBytes / 8, [&](int64_t begin, int64_t end) {
        fault.Add(ActiveKernels().check_bags(move, begin, end));
      });
  return fault.key();
}

}  // namespace

FaultKey Execute(const MoveCall& call, const Threads& threads) {
  Move move = call.move;
  const Array<Segment> ad_segments(move.ads.present ? move.segment_count + 1 : 0);
  if (move.ads.present) move.segments = &ad_segments[0];
  const FaultKey fault = Check(move, &ad_segments[0], threads);
  const int64_t bytes = move.out_rows * move.row_bytes;
  if (bytes == 0) return fault;
  if (fault != kNoFault) {
    ActiveKernels().spoil(move);
    return fault;
  }
  AdviseFresh(move.out, bytes);
  threads.For(2 * bytes).RunSlices(
      move.out_rows, kSliceBytes / move.row_bytes + 1,
      [&](int64_t begin, int64_t end) { ActiveKernels().copy_rows(move, begin, end); });
  return kNoFault;
}

}  // namespace tbe::cpu
