#include "xla_ffi/store/log.h"

#include <algorithm>

#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/store/checksum.h"
#include "xla_ffi/store/error.h"
#include "xla_ffi/store/file.h"
#include "xla_ffi/store/index.h"
#include "xla_ffi/store/own_threads.h"

#ifndef TBE_LEAST_SEGMENT_BYTES  // Tests make it small, to reclaim often.
#define TBE_LEAST_SEGMENT_BYTES (8 << 20)
#endif

namespace tbe::store {
namespace {

// Between these sizes a segment is a share of the log, which keeps both their number and the work
// of reclaiming one small.
constexpr int64_t kLeastSegmentBytes = TBE_LEAST_SEGMENT_BYTES, kMostSegmentBytes = 1 << 30;
constexpr int64_t kSegmentsPerLog = 32;

// The log's size over the least possible: where reclaiming starts, and where writers wait for it.
constexpr double kReclaimFrom = 1.7, kWaitFrom = 2.5;
constexpr int64_t kIgnoredWaste = kLeastSegmentBytes / 128;

// Each opening of a store starts a segment, so small ones are merged.
constexpr int64_t kSmallSegmentBytes = kLeastSegmentBytes / 4, kMostSmallSegments = 16;

constexpr int64_t kWriteBytes = 768 << 10;  // Packed and written while it is in the CPU's cache.
constexpr int64_t kSharedWriteBytes = kLeastSegmentBytes / 8;  // Worth starting a thread for.

template <class Pack>
void PackRows(const Extent& extent, std::span<const Entry> entries, Pack&& pack) {
  const int64_t each = extent.files->record_bytes();
  const int64_t step = std::min(kWriteBytes / each + 1, extent.count);
  const cpu::Array<char> records(step * each);
  for (int64_t begin = 0; begin < extent.count; begin += step) {
    const int64_t count = std::min(step, extent.count - begin);
    for (int64_t i = 0; i < count; ++i) pack(begin + i, &records[i * each]);
    for (int64_t i = 0; i < count; ++i)
      Seal(entries[begin + i].key, &records[i * each], extent.files->row_bytes);
    extent.WriteRows(&records[0], begin, begin + count);
  }
}

}  // namespace

void Extent::WriteEntries(std::span<const Entry> entries) const {
  File(files->keys_path, File::Mode::kWrite)
      .Write(entries.data(), entries.size_bytes(), RecordOf(first) * sizeof(Entry));
}

void Extent::WriteRows(const char* records, int64_t begin, int64_t end) const {
  const int64_t each = files->record_bytes();
  File(files->rows_path, File::Mode::kWrite)
      .Write(records, (end - begin) * each, (RecordOf(first) + begin) * each);
}

Log::Log(std::string directory, int64_t row_bytes, Segments segments)
    : directory_(std::move(directory)), row_bytes_(row_bytes), segments_(std::move(segments)) {
  for (const Segment& segment : segments_) bytes_ += segment.bytes();
}

void Log::SetLive(Location location, bool live) {
  Segment& segment = segments_[SegmentOf(location)];
  segment.live += live - segment.IsLive(RecordOf(location));
  uint64_t& word = segment.live_bits[RecordOf(location) / 64];
  word = (word & ~(uint64_t{1} << location % 64)) | uint64_t{live} << location % 64;
}

int64_t Log::Start(bool with_rows) {
  const int64_t number =
      std::ranges::find_if(segments_, [](const Segment& s) { return !s.files; }) -
      segments_.begin();
  if (number == 1 << (kLocationBits - kRecordBits))
    throw Error(Text(directory_, ": a table has reached its limit of ", number, " segments"));
  auto files = std::make_shared<Files>(directory_, RandomWord(), with_rows * row_bytes_, false);
  for (const std::string& path : files->paths()) File created(path, File::Mode::kCreate);
  segments_.resize(std::max<size_t>(segments_.size(), number + 1));
  segments_[number].files = std::move(files);
  return number;
}

Extent Log::Reserve(Writer writer, bool with_rows, int64_t count) {
  int64_t& open = open_[static_cast<int>(writer)][with_rows];
  const auto room = [&] {
    const int64_t bytes =
        std::clamp(bytes_ / kSegmentsPerLog, kLeastSegmentBytes, kMostSegmentBytes);
    const Segment& segment = segments_[open];
    return std::min(bytes / segment.BytesOf(1) + 1, kMostRecords) - segment.records;
  };
  if (open == kNone || room() <= 0) open = Start(with_rows);
  const Segment& segment = segments_[open];
  return {segment.files, static_cast<Location>(open << kRecordBits | segment.records),
          std::min(count, room())};
}

void Log::Extend(const Extent& extent, std::span<const Entry> entries) {
  Segment& segment = segments_[SegmentOf(extent.first)];
  segment.live_bits.resize((segment.records + extent.count + 63) / 64);
  segment.records += extent.count;
  segment.keys_checksum = Checksum(segment.keys_checksum, entries.data(), entries.size_bytes());
  bytes_ += segment.BytesOf(extent.count);
  bytes_written_ += segment.BytesOf(extent.count);
}

std::vector<Location> Log::Append(std::span<const Entry> entries,
                                  const std::function<void(int64_t, char*)>& pack) {
  std::vector<Location> locations;
  locations.reserve(entries.size());
  while (locations.size() < entries.size()) {
    const int64_t done = locations.size(), left = entries.size() - done;
    const bool shared = pack && left > 1 && left * row_bytes_ >= kSharedWriteBytes;
    std::vector<Extent> extents{Reserve(Writer::kCaller, pack != nullptr, left / (1 + shared))};
    if (shared) extents.push_back(Reserve(Writer::kHelper, true, left - left / 2));
    const auto first_of = [&](size_t e) { return done + (e == 0 ? 0 : extents[0].count); };
    OwnThreads().Run(extents.size(), [&](int64_t e) {
      const auto own = entries.subspan(first_of(e), extents[e].count);
      if (pack)
        PackRows(extents[e], own, [&](int64_t i, char* row) { pack(first_of(e) + i, row); });
      extents[e].WriteEntries(own);
    });
    for (size_t e = 0; e < extents.size(); ++e) {
      Extend(extents[e], entries.subspan(first_of(e), extents[e].count));
      for (int64_t i = 0; i < extents[e].count; ++i) locations.push_back(extents[e].first + i);
    }
  }
  return locations;
}

void Log::Sync() {
  for (const bool wait : {false, true}) {
    for (Segment& segment : segments_) {
      if (segment.live == 0 || segment.synced == segment.records) continue;
      for (const std::string& path : segment.files->paths()) {
        const File file(path, File::Mode::kWrite);
        wait ? file.Sync() : file.WillSync();
      }
      if (wait) segment.synced = segment.records;
    }
  }
}

std::shared_ptr<Files> Log::NextToSync() {
  for (int64_t s = 0; s < std::ssize(segments_); ++s) {
    Segment& segment = segments_[s];
    if (segment.synced < segment.records && !IsOpen(s) && !std::exchange(segment.syncing, true))
      return segment.files;
  }
  return nullptr;
}

bool Log::IsOpen(int64_t segment) const {
  return std::ranges::any_of(
      open_, [&](const auto& pair) { return pair[0] == segment || pair[1] == segment; });
}

std::optional<int64_t> Log::ChooseVictim(int64_t needed_bytes) {
  int64_t emptiest = kNone, smallest = kNone, small = 0;
  const auto share = [&](int64_t s) {
    return static_cast<double>(segments_[s].BytesOf(segments_[s].live)) / segments_[s].bytes();
  };
  for (int64_t s = 0; s < std::ssize(segments_); ++s) {
    const Segment& segment = segments_[s];
    if (!segment.files) continue;
    if (segment.live == 0 && !IsOpen(s)) return s;
    if (segment.records > 0 && (emptiest == kNone || share(s) < share(emptiest))) emptiest = s;
    if (IsOpen(s) || segment.bytes() >= kSmallSegmentBytes || segment.records == kMostRecords)
      continue;
    ++small;
    if (smallest == kNone || segment.bytes() < segments_[smallest].bytes()) smallest = s;
  }
  if (bytes_ <= kReclaimFrom * needed_bytes + kIgnoredWaste)
    return small > kMostSmallSegments ? std::optional(smallest) : std::nullopt;
  for (auto& pair : open_) std::ranges::replace(pair, emptiest, kNone);
  return emptiest;
}

bool Log::FarTooLarge(int64_t needed_bytes) const {
  return bytes_ > kWaitFrom * needed_bytes + 4 * kLeastSegmentBytes;
}

void Log::Drop(int64_t segment) {
  bytes_ -= segments_[segment].bytes();
  segments_[segment] = {};
}

}  // namespace tbe::store
