// The call that copies segments. Work is cut by output bytes, so one large segment uses all
// threads.
#include <algorithm>
#include <cstring>
#include <type_traits>

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/ops.h"

namespace tbe::cpu {
namespace {

constexpr int64_t kSliceBytes = 256 << 10;

// Fills out[bytes] with copies of pattern[period], starting `phase` bytes into it.
void Repeat(char* out, int64_t bytes, const char* pattern, int64_t period, int64_t phase) {
  constexpr int64_t kBlock = 32, kCachedBytes = 8 << 10;
  if (phase > 0 || bytes <= period) {
    const int64_t head = std::min(bytes, period - phase);
    std::memcpy(out, pattern + phase, head);
    if (head == bytes) return;
    out += head;
    bytes -= head;
  }
  if (period >= 4 && period <= kBlock && ((period | bytes) & (period - 1)) == 0 &&
      bytes >= kBlock) {  // A few ids, for many ads.
    Words<4> halves[2];
    for (int h = 0; h < 2; ++h) {
      const auto word = [&](int i) {
        return Read<uint32_t>(pattern + ((16 * h + 4 * i) & (period - 1)));
      };
      halves[h] = Words<4>{word(0), word(1), word(2), word(3)};
    }
    const auto put = [&](char* at) {
      Write(at, halves[0]);
      Write(at + kBlock / 2, halves[1]);
    };
    for (int64_t at = 0; at + kBlock <= bytes; at += kBlock) put(out + at);
    return put(out + bytes - kBlock);
  }
  int64_t done = std::min(bytes, period);
  std::memcpy(out, pattern, done);
  for (int64_t step = done; done < bytes;) {
    const int64_t next = std::min(step, bytes - done);
    std::memcpy(out + done, out, next);
    done += next;
    if (step < kCachedBytes) step = done;
  }
}

// A quick test, which the compiler vectorizes, that CheckBag passes bags [begin, end) of segment s.
template <class T>
bool BagsAreValid(const Move& move, int64_t s, int64_t begin, int64_t end) {
  using U = std::make_unsigned_t<T>;
  int64_t place;
  if (move.CheckBag(s, begin, place) != MoveFault::kNone ||
      move.CheckBag(s, end - 1, place) != MoveFault::kNone)
    return false;
  const Segment segment = move.segments[s];
  const U* const out = static_cast<const U*>(move.out_offsets.data) + begin;
  U differs = 0, signs = 0;
  if (segment.count > 1) {
    const U* const in =
        static_cast<const U*>(move.offsets.data) + segment.source + (begin - segment.target);
    const U shift = out[0] - in[0];
    for (int64_t i = 1; i <= end - begin; ++i) {
      differs |= (out[i] - in[i]) ^ shift;
      signs |= out[i] | (out[i] - out[i - 1]);
    }
  } else {
    const U length = out[1] - out[0];
    for (int64_t i = 1; i <= end - begin; ++i) {
      differs |= (out[i] - out[i - 1]) ^ length;
      signs |= out[i];
    }
  }
  return differs == 0 && static_cast<T>(signs) >= 0;
}

FaultKey CheckBags(const Move& move, int64_t begin, int64_t end) {
  const auto are_valid = move.offsets.wide ? BagsAreValid<int64_t> : BagsAreValid<int32_t>;
  FaultKey fault = kNoFault;
  for (int64_t s = move.SegmentOfUnit(begin), stop; begin < end; ++s, begin = stop) {
    stop = std::min<int64_t>(end, move.segments[s + 1].target);
    if (begin == stop || are_valid(move, s, begin, stop)) continue;
    for (int64_t bag = begin; bag < stop; ++bag) fault = Min(fault, CheckBag(move, s, bag));
  }
  return fault;
}

// Also works out an ad batch's segments, which are valid if its ruler is.
FaultKey Check(const Move& move, Segment* ad_segments, const Threads& threads) {
  for (int64_t i = 0; i < move.ruler.count; ++i) {
    if (!move.ruler.IsValid(i)) return MakeFault(move.ruler.name, i);
  }
  if (move.ads.present) {
    const Ruler ruler = move.ruler;
    const Ads ads = move.ads;
    for (int64_t f = 0; f < ads.features; ++f) {
      for (int64_t r = 0; r < ruler.count; ++r) *ad_segments++ = ads.SegmentOf(ruler, f, r);
    }
    *ad_segments = ads.SegmentOf(ruler, ads.features, 0);
  }
  for (int64_t s = 0; !move.ads.present && s < move.segment_count; ++s) {
    if (!move.SegmentIsValid(s)) return MakeFault(MoveFault::kSegment, s);
  }
  if (!move.jagged) return kNoFault;
  FirstFault fault;
  threads.For(8 * move.out_units)
      .RunSlices(move.out_units, kSliceBytes / 8,
                 [&](int64_t begin, int64_t end) { fault.Add(CheckBags(move, begin, end)); });
  return fault.key();
}

void CopyRows(const Move move, int64_t begin, int64_t end) {
  for (int64_t s = move.SegmentOfRow(begin); begin < end; ++s) {
    const Run run(move, s);
    const int64_t stop = std::min(end, run.end), into = begin - run.target;
    char* const out = move.out + begin * move.row_bytes;
    const int64_t bytes = (stop - begin) * move.row_bytes;
    if (run.count > 0) {
      Repeat(out, bytes, move.data + run.source * move.row_bytes, run.count * move.row_bytes,
             (into < run.count ? into : into % run.count) * move.row_bytes);
    } else if (bytes > 0) {
      Repeat(out, bytes, move.fills, move.element_bytes, 0);
    }
    begin = stop;
  }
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
    Repeat(move.out, bytes, move.fills + move.element_bytes, move.element_bytes, 0);
    return fault;
  }
  AdviseFresh(move.out, bytes);
  threads.For(2 * bytes).RunSlices(move.out_rows, kSliceBytes / move.row_bytes + 1,
                                   [&](int64_t begin, int64_t end) { CopyRows(move, begin, end); });
  return kNoFault;
}

}  // namespace tbe::cpu
