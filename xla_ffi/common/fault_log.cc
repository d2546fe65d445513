#include "xla_ffi/common/fault_log.h"

#include <cstdio>
#include <mutex>
#include <utility>

#include "xla_ffi/common/text.h"

namespace tbe {
namespace {

std::mutex mutex;
Fault waiting{};  // Guarded by mutex.

std::string DescribeId(const Fault& f) {
  if (f.value == kSpoilt && f.place == 0) {
    return Text(
        "id ", f.value, " at position 0 marks the result of an earlier error: a reordering of ",
        "inconsistent offsets, or a SparseGrad that overflowed or held bad ids when compacted");
  }
  const bool bare = f.feature == kNoFeature;
  if (f.limit < 0 || (f.value >= 0 && f.value < f.limit)) {
    return Text(bare ? "table" : Text("tables[", f.table, "]"),
                ".index: expected -1 or a kept row for id ", f.value, ", got a row out of range");
  }
  return Text(bare ? "ids: got" : Text("bags.ids: feature ", f.feature, " has"), " id ", f.value,
              " at position ", f.place, "; expected -1 (padding) or an id in [0, ", f.limit, ")",
              bare ? "" : Text(" for table ", f.table),
              ". Pass skip_bad_ids=True to treat such ids as padding");
}

std::string DescribeMove(const Fault& f) {
  const std::string got = Text(", got ", f.value, " at position ", f.place);
  switch (static_cast<MoveFault>(f.table)) {
    case MoveFault::kBatchOffsets:
      return Text(
          "batch_offsets: expected values that start at 0, never fall, and end at num_ads = ",
          f.limit, " (or below it, with max_batch_size)", got);
    case MoveFault::kRuler:
    case MoveFault::kOffsets:
      return Text(
          "offsets: expected values that start at 0, never fall, fit the width of any padded ",
          "input, and stay within the jagged rows' length = ", f.limit, got);
    case MoveFault::kOutOffsets:
      return Text(
          "reordered_offsets: expected the cumulative sum, from 0, of the reordered lengths", got);
    case MoveFault::kSize:
      return Text("capacity or size: expected at least ", f.value, ", got ", f.limit);
    default:
      return Text("segment ", f.place, " lies outside its arrays");
  }
}

}  // namespace

std::string Describe(const Fault& f) {
  switch (f.kind) {
    case FaultKind::kNone:
      break;
    case FaultKind::kOffset:
      if (f.value == kSpoilt && f.place == 0) {
        return Text("bags.offsets: ", f.value,
                    " at position 0 marks bags that were built, split or ",
                    "joined by vmap from traced lengths or offsets that were out of range");
      }
      return Text("bags.offsets: feature ", f.feature, " has offset ", f.value, " at position ",
                  f.place, "; expected offsets that start at 0, never fall, and end at or below ",
                  "len(ids) = ", f.limit);
    case FaultKind::kId:
      return DescribeId(f);
    case FaultKind::kSetting:
      return Text(f.place == 0 ? "learning_rate" : "a hyperparameter", " of optimizer ", f.table,
                  " is NaN, infinite or out of range; no row was written");
    case FaultKind::kOverflow:
      return Text("capacity: the gradient of table ", f.table, " touches ", f.place,
                  " distinct rows, more than its capacity; raise the capacity");
    case FaultKind::kMove:
      return DescribeMove(f);
    case FaultKind::kUnquantizable:
      return Text(
          "row ", f.place, " cannot be stored: expected finite values that fit the table's format ",
          "(65504 at most for float16 values, scales and biases), got a NaN, an infinity or ",
          "larger values");
    case FaultKind::kGradient:
      return Text("the gradient of row ", static_cast<uint64_t>(f.place), " of table ", f.table,
                  " is NaN, infinite or too large to square; no such row was written");
  }
  return "no error";
}

void RecordFault(const Fault& fault) {
  if (fault.kind == FaultKind::kNone) return;
  const std::lock_guard lock(mutex);
  if (waiting.kind != FaultKind::kNone) return;
  waiting = fault;
  std::fprintf(stderr, "jax_tbe: %s. jax_tbe.check() raises this; no more is logged until then.\n",
               Describe(fault).c_str());
}

std::optional<std::string> TakeFault() {
  const std::lock_guard lock(mutex);
  if (waiting.kind == FaultKind::kNone) return std::nullopt;
  return Describe(std::exchange(waiting, Fault{}));
}

}  // namespace tbe
