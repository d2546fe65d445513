// One table's segments: where new records go, which are live, and what to reclaim.
#pragma once

#include <optional>

#include "xla_ffi/store/segment.h"

namespace tbe::store {

// Room for records at the end of a segment. Writing there needs no lock.
struct Extent {
  std::shared_ptr<Files> files;
  Location first;
  int64_t count;

  void WriteEntries(std::span<const Entry> entries) const;
  // Writes sealed records over the extent's records [begin, end).
  void WriteRows(const char* records, int64_t begin, int64_t end) const;
};

class Log {
 public:
  // Rows that outlive a segment tend to last, so the reclaimer keeps them in segments of their own.
  // A file takes one write at a time, so a caller with much to write has a helper with another.
  enum class Writer { kCaller, kHelper, kReclaimer };

  Log(std::string directory, int64_t row_bytes, Segments segments);

  const Segments& segments() const { return segments_; }
  bool HasRow(Location location) const { return segments_[SegmentOf(location)].has_rows(); }
  bool IsLive(Location location) const {
    return segments_[SegmentOf(location)].IsLive(RecordOf(location));
  }
  void SetLive(Location location, bool live);

  // Room for at least one record and at most `count`, until the writer's next call.
  Extent Reserve(Writer writer, bool with_rows, int64_t count);
  // Takes in an extent that has been written. Its records start dead.
  void Extend(const Extent& extent, std::span<const Entry> entries);

  // Writes records, which start dead, and returns where. pack(i, row) may run on any thread;
  // without it, the records have no rows.
  std::vector<Location> Append(std::span<const Entry> entries,
                               const std::function<void(int64_t, char*)>& pack);

  // Makes every live record survive a power cut, once the directory is synced too.
  void Sync();

  // A finished segment that the disk should start on now, to shorten the next Sync; or null.
  std::shared_ptr<Files> NextToSync();

  int64_t bytes() const { return bytes_; }
  int64_t bytes_written() const { return bytes_written_; }

  // The segment to reclaim next, if the table could fit in `needed_bytes`. It gets no more records.
  std::optional<int64_t> ChooseVictim(int64_t needed_bytes);
  // Whether writers should wait for the reclaimer.
  bool FarTooLarge(int64_t needed_bytes) const;
  // Forgets a segment with no live records. The files go with their last owner.
  void Drop(int64_t segment);

 private:
  static constexpr int64_t kNone = -1;

  int64_t Start(bool with_rows);
  bool IsOpen(int64_t segment) const;

  std::string directory_;
  int64_t row_bytes_;
  Segments segments_;
  // By writer, and by whether it has rows. A segment from before this log is never among them: a
  // snapshot may share its files and own what follows its last record.
  int64_t open_[3][2] = {{kNone, kNone}, {kNone, kNone}, {kNone, kNone}};
  int64_t bytes_ = 0, bytes_written_ = 0;
};

}  // namespace tbe::store
