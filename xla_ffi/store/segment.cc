#include "xla_ffi/store/segment.h"

#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <deque>

#include "xla_ffi/store/checksum.h"
#include "xla_ffi/store/error.h"
#include "xla_ffi/store/file.h"

namespace tbe::store {
namespace {

// A task starts all its reads before it waits for any. Its files stay open that long.
constexpr int64_t kReadsPerTask = 512, kTaskBytes = 1 << 20, kMostOpenFiles = 16;
// Copying this much that is not wanted costs less than another system call.
constexpr int64_t kSkippedBytes = 2048;

std::string Stem(const std::string& directory, uint64_t name) {
  char digits[17];
  std::snprintf(digits, sizeof digits, "%016" PRIx64, name);
  return directory + "/" + digits;
}

uint32_t RowChecksum(uint64_t key, const char* row, int64_t row_bytes) {
  return Checksum(Checksum(0, &key, sizeof key), row, row_bytes);
}

class Reader {
 public:
  Reader(const Segments& segments, const std::function<void(int64_t, const char*)>& take)
      : segments_(segments), take_(take) {}

  // `wanted` ascends.
  void ReadAll(std::span<const Wanted> wanted) {
    for (size_t begin = 0, end; begin < wanted.size(); begin = end) {
      const int64_t segment = SegmentOf(wanted[begin].location);
      const Files& files = *segments_[segment].files;
      if (begin == 0 || segment != SegmentOf(wanted[begin - 1].location)) {
        if (open_.size() == kMostOpenFiles) Finish();
        open_.emplace_back(files.rows_path, File::Mode::kReadAtRandom);
      }
      const Location near = 1 + kSkippedBytes / files.record_bytes();
      for (end = begin + 1; end < wanted.size() && SegmentOf(wanted[end].location) == segment &&
                            wanted[end].location - wanted[end - 1].location <= near;) {
        ++end;
      }
      Start({&open_.back(), &files, wanted.subspan(begin, end - begin)});
    }
    Finish();
  }

 private:
  // Rows that lie close together.
  struct Run {
    const File* file;
    const Files* files;
    std::span<const Wanted> rows;

    int64_t offset() const { return RecordOf(rows[0].location) * files->record_bytes(); }
    int64_t bytes() const {
      return (rows.back().location - rows[0].location + 1) * files->record_bytes();
    }
  };

  void Start(const Run& run) {
    buffer_.resize(std::max<size_t>(buffer_.size(), run.bytes()));
    if (run.file->TryRead(buffer_.data(), run.bytes(), run.offset())) return Deliver(run);
    run.file->WillRead(run.bytes(), run.offset());
    waiting_.push_back(run);
  }

  void Finish() {
    for (const Run& run : waiting_) {
      run.file->Read(buffer_.data(), run.bytes(), run.offset());
      Deliver(run);
    }
    waiting_.clear();
    open_.clear();
  }

  void Deliver(const Run& run) const {
    const int64_t row_bytes = run.files->row_bytes;
    for (const Wanted& wanted : run.rows) {
      const char* const row =
          &buffer_[(wanted.location - run.rows[0].location) * run.files->record_bytes()];
      if (Read<uint32_t>(row + row_bytes) != RowChecksum(wanted.key, row, row_bytes))
        Damaged(run.files->rows_path, "the row of key ", wanted.key, " fails its checksum");
      take_(wanted.target, row);
    }
  }

  const Segments& segments_;
  const std::function<void(int64_t, const char*)>& take_;
  std::deque<File> open_;
  std::vector<Run> waiting_;
  std::vector<char> buffer_;
};

}  // namespace

Files::Files(const std::string& directory, uint64_t name, int64_t row_bytes, bool keep)
    : name(name),
      row_bytes(row_bytes),
      keys_path(Stem(directory, name) + ".keys"),
      rows_path(Stem(directory, name) + ".rows"),
      keep(keep),
      process_(getpid()) {}

Files::~Files() {
  if (keep || process_ != getpid()) return;
  Remove(keys_path);
  if (row_bytes > 0) Remove(rows_path);
}

bool Files::IsNamedLike(const std::string& entry) {
  return entry.size() == 21 && entry.find_first_not_of("0123456789abcdef") == 16 &&
         (entry.ends_with(".keys") || entry.ends_with(".rows"));
}

std::vector<std::string> Files::paths() const {
  if (row_bytes == 0) return {keys_path};
  return {keys_path, rows_path};
}

std::vector<Entry> Segment::ReadEntries() const {
  std::vector<Entry> entries(records);
  File(files->keys_path, File::Mode::kRead).Read(entries.data(), records * sizeof(Entry), 0);
  if (Checksum(0, entries.data(), records * sizeof(Entry)) != keys_checksum)
    Damaged(files->keys_path, "it fails its checksum");
  return entries;
}

void Segment::Measure() {
  stray_bytes = 0;
  for (const std::string& path : files->paths()) {
    const int64_t size = File(path, File::Mode::kRead).Size();
    const int64_t expected =
        records * (path == files->keys_path ? sizeof(Entry) : files->record_bytes());
    if (size < expected) Damaged(path, "expected at least ", expected, " bytes, got ", size);
    stray_bytes += size - expected;
  }
}

void EachLive(const Segments& segments, bool with_rows,
              const std::function<void(const Entry&, Location)>& fn) {
  for (size_t s = 0; s < segments.size(); ++s) {
    const Segment& segment = segments[s];
    if (segment.live == 0 || segment.has_rows() != with_rows) continue;
    const std::vector<Entry> entries = segment.ReadEntries();
    for (int64_t r = 0; r < segment.records; ++r) {
      if (segment.IsLive(r)) fn(entries[r], s << kRecordBits | r);
    }
  }
}

void Seal(uint64_t key, char* record, int64_t row_bytes) {
  Write(record + row_bytes, RowChecksum(key, record, row_bytes));
}

void ReadRows(const Segments& segments, std::span<Wanted> wanted, const cpu::Threads& threads,
              const std::function<void(int64_t, const char*)>& take) {
  if (wanted.empty()) return;
  std::ranges::sort(wanted, {}, &Wanted::location);
  const int64_t row_bytes = segments[SegmentOf(wanted[0].location)].files->row_bytes;
  threads.RunSlices(wanted.size(), std::clamp<int64_t>(kTaskBytes / row_bytes, 1, kReadsPerTask),
                    [&](int64_t begin, int64_t end) {
                      Reader(segments, take).ReadAll(wanted.subspan(begin, end - begin));
                    });
}

}  // namespace tbe::store
