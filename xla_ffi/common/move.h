// Copying runs of rows to new places: what reordering, selecting and padding all come down to.
#pragma once

#include "xla_ffi/common/indices.h"

namespace tbe {

// Units [source, source + count) go to the output's units from `target` up to the next segment's
// target. They repeat if that is longer; if count is 0, it is filled.
struct Segment {
  int32_t source, count, target;
};

// What a move can find wrong, in order of precedence.
enum class MoveFault : int32_t {
  kBatchOffsets,
  kRuler,
  kOffsets,
  kOutOffsets,
  kSize,
  kSegment,
  kNone
};

// The user's array that the segments were worked out from. It must start at 0, rise by at most
// `most_step` at a time, and end between `least_end` and `most_end`.
struct Ruler {
  Indices values;
  int64_t count, least_end, most_end, most_step;
  MoveFault name;

  TBE_INLINE bool IsValid(int64_t i) const {
    const int64_t value = values[i];
    if (i == count - 1 && value < least_end) return false;
    if (i == 0) return value == 0;
    return value >= 0 && value <= most_end && values[i - 1] <= value &&
           value - most_step <= values[i - 1];
  }
};

// A batch of ads, whose ruler is the count of ads before each request. It has a segment for each
// feature and request; one more request, with no input, pads a feature to `slots` units.
struct Ads {
  bool present, broadcast;
  int64_t features, slots;

  TBE_INLINE Segment SegmentOf(const Ruler& ruler, int64_t feature, int64_t request) const {
    const int64_t first = ruler.values[request];
    const bool real = request + 1 < ruler.count && feature < features;
    const int64_t ads = real ? ruler.values[request + 1] - first : 0;
    const int64_t source =
        broadcast ? request * features + feature : first * features + feature * ads;
    return {static_cast<int32_t>(ads > 0 ? source : 0),
            static_cast<int32_t>(broadcast ? ads > 0 : ads),
            static_cast<int32_t>(feature * slots + first)};
  }
};

// A unit is a row or, if the move is `jagged`, a bag of rows. Bags keep their lengths, and only a
// segment of one bag may repeat.
struct Move {
  Ruler ruler;
  Ads ads;
  const Segment* segments;  // With one more, whose target is the end. Null for ads, at first.
  int64_t segment_count;
  bool jagged;
  Indices offsets, out_offsets;
  int64_t units, out_units;
  const char* data;
  char* out;
  int64_t rows, out_rows;
  int64_t row_bytes;
  int32_t element_bytes;
  const char* fills;  // Two elements: for filled rows, and for all rows if there is a fault.

  TBE_INLINE int64_t SourceRow(int64_t unit) const { return jagged ? offsets[unit] : unit; }
  TBE_INLINE int64_t TargetRow(int64_t segment) const {
    if (segment_count == 0 || out_units == 0) return 0;  // There was nothing to check.
    return jagged ? out_offsets[segments[segment].target] : segments[segment].target;
  }

  // Checked first. After this, a segment's units may be looked up.
  TBE_INLINE bool SegmentIsValid(int64_t s) const {
    const Segment segment = segments[s];
    const int64_t span = int64_t{segments[s + 1].target} - segment.target;
    if ((s == 0 && segment.target != 0) || span < 0 || segments[s + 1].target > out_units)
      return false;
    if (jagged && s == segment_count - 1 && segments[s + 1].target != out_units) return false;
    if (jagged && segment.count > 1 && segment.count != span) return false;
    return segment.source >= 0 && segment.count >= 0 &&
           int64_t{segment.source} + segment.count <= units;
  }

  // Checks the output's bag number `bag`, which lies in segment s, and sets `place` if it is bad.
  TBE_INLINE MoveFault CheckBag(int64_t s, int64_t bag, int64_t& place) const {
    const Segment segment = segments[s];
    int64_t length = 0;
    if (segment.count > 0) {
      place = segment.source + (segment.count > 1 ? bag - segment.target : 0);
      const int64_t begin = offsets[place];
      if (begin < 0 || begin > rows || (place == 0 && begin != 0)) return MoveFault::kOffsets;
      const int64_t end = offsets[++place];
      if (end < begin || end > rows) return MoveFault::kOffsets;
      length = end - begin;
    }
    const int64_t begin = out_offsets[place = bag];
    if (begin < 0 || (bag == 0 && begin != 0)) return MoveFault::kOutOffsets;
    const int64_t end = out_offsets[++place];
    if (end < begin || end - begin != length) return MoveFault::kOutOffsets;
    if (end <= out_rows) return MoveFault::kNone;
    place = out_units;
    return MoveFault::kSize;
  }

  TBE_INLINE int64_t SegmentOfUnit(int64_t unit) const {
    return LastAtMost(segment_count, unit,
                      [&](int64_t s) TBE_LAMBDA { return segments[s].target; });
  }
  // segment_count for a row past the last segment.
  TBE_INLINE int64_t SegmentOfRow(int64_t row) const {
    return LastAtMost(segment_count + 1, row, [&](int64_t s) TBE_LAMBDA { return TargetRow(s); });
  }
};

// A segment, in rows. The one past the last fills the rest of the output.
struct Run {
  int64_t source, count, target, end;

  TBE_INLINE Run(const Move& move, int64_t s)
      : source(0), count(0), target(move.TargetRow(s)), end(move.out_rows) {
    if (s == move.segment_count) return;
    const Segment segment = move.segments[s];
    end = move.TargetRow(s + 1);
    if (segment.count == 0 || target == end) return;
    source = move.SourceRow(segment.source);
    count = move.SourceRow(int64_t{segment.source} + segment.count) - source;
  }
};

}  // namespace tbe
