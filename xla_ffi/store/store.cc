// Opening, committing and closing. session.cc and background.cc have the rest of Store.
#include "xla_ffi/store/store.h"

#include <algorithm>
#include <cerrno>

#include "xla_ffi/store/error.h"

namespace tbe::store {

Store::Store(Options options) : options_(std::move(options)) {
  const Manifest empty{options_.schema, 0, std::vector<Segments>(options_.shapes.size())};
  const Manifest& found = directory_.emplace(options_.path, options_.read_only, empty).committed();
  if (found.schema != empty.schema || found.tables.size() != empty.tables.size())
    throw Error(Text(options_.path, " holds other tables: ", found.schema));
  tables_ = LoadTables(found);
  quotas_.resize(tables_.size());
  step_ = found.step;
  if (!options_.read_only) directory_->Sweep();
  try {
    prefetcher_ = std::thread(&Store::PrefetchForever, this);
    if (!options_.read_only) reclaimer_ = std::thread(&Store::ReclaimForever, this);
  } catch (...) {
    Close();
    throw;
  }
}

Store::~Store() { Close(); }

void Store::CheckRowBytes(const Manifest& manifest) const {
  for (size_t t = 0; t < manifest.tables.size(); ++t) {
    const int64_t expected = options_.shapes[t].row_bytes();
    for (const Segment& segment : manifest.tables[t]) {
      const Files& files = *segment.files;
      if (segment.has_rows() && files.row_bytes != expected)
        Damaged(files.rows_path, "expected rows of ", expected, " bytes, got ", files.row_bytes);
    }
  }
}

Store::Tables Store::LoadTables(Manifest manifest) const {
  CheckRowBytes(manifest);
  Tables tables(options_.shapes.size());
  OwnThreads().Run(tables.size(), [&](int64_t t) {
    for (Segment& segment : manifest.tables[t]) segment.Measure();
    tables[t] = std::make_unique<StoredTable>(options_.shapes[t], options_.path,
                                              std::move(manifest.tables[t]));
  });
  return tables;
}

void Store::Check(Access access) const {
  if (*closed_) throw Error(Text("the store at ", options_.path, " is closed"));
  if (access != Access::kRead && options_.read_only)
    throw Error(Text("the store at ", options_.path, " was opened with read_only=True"), EROFS);
  if (access != Access::kRecover && !broken_.empty()) {
    throw Error(Text("the store at ", options_.path, " stopped half way through a change (",
                     broken_,
                     "). Its last commit is safe: close(commit=False), and open it again"));
  }
}

Store::Lock Store::Enter(Access access) {
  Lock lock(mutex_);
  Check(access);
  return lock;
}

void Store::Irreversibly(const std::function<void()>& fn) {
  try {
    fn();
  } catch (const std::exception& error) {
    broken_ = "no memory";  // Short enough to need none.
    broken_ = error.what();
    throw;
  }
}

const Shape& Store::ShapeAt(int64_t table) const {
  const int64_t count = options_.shapes.size();
  Require(0 <= table && table < count, "table: expected 0 to ", count - 1, ", got ", table);
  return options_.shapes[table];
}

void Store::CheckKey(int64_t table, uint64_t key) const {
  const Buckets& buckets = options_.shapes[table].buckets;
  if (!buckets.Owns(key)) throw BadValue(Text("keys: ", buckets.Refusal(key)));
}

void Store::Changed() {
  ++version_;
  uncommitted_ = true;
  WakeReclaimer();
}

int32_t Store::step() {
  const Lock lock = Enter(Access::kRead);
  return step_;
}

void Store::SetStep(int32_t step) {
  Require(step >= 0, "step: expected at least 0, got ", step);  // A manifest holds no other.
  const Lock lock = Enter(Access::kWrite);
  step_ = step;
  Changed();
}

bool Store::HasUncommitted() {
  const Lock lock(mutex_);
  return uncommitted_ && !*closed_;
}

std::vector<TableStats> Store::Stats() {
  const Lock lock = Enter(Access::kRead);
  std::vector<TableStats> all;
  for (size_t t = 0; t < tables_.size(); ++t) {
    StoredTable& table = *tables_[t];
    int64_t disk_bytes = table.log().bytes();
    std::vector<const Files*> current;
    for (const Segment& segment : table.log().segments()) current.push_back(segment.files.get());
    std::ranges::sort(current);
    for (const Segment& segment : directory_->committed().tables[t]) {
      if (!std::ranges::binary_search(current, segment.files.get())) disk_bytes += segment.bytes();
    }
    all.push_back({table.counters(), table.cache().size() * table.cache().line_bytes(),
                   table.index().bytes(), table.needed_bytes(), disk_bytes,
                   table.log().bytes_written()});
  }
  return all;
}

void Store::Read(int64_t table, std::span<const uint64_t> keys, Rows out, bool* found) {
  const Lock lock = Enter(Access::kRead);
  StoredTable& stored = *tables_.at(table);
  if (!stored.shape().buckets.OwnsAll()) {
    for (const uint64_t key : keys) CheckKey(table, key);
  }
  stored.Read(keys, out, found, OwnThreads());
}

void Store::Write(int64_t table, std::vector<Entry> entries, const Rows* rows) {
  const Lock lock = EnterToAppend();
  StoredTable& stored = *tables_.at(table);
  const bool owns_all = stored.shape().buckets.OwnsAll();
  for (Entry& entry : entries) {
    if (!owns_all) CheckKey(table, entry.key);
    entry.version = version_ + 1;
    entry.seen = std::min(entry.seen, kMostSeen);
  }
  stored.Write(entries, rows);
  Changed();
}

int64_t Store::Evict(int64_t table, int64_t most_age, int64_t least_seen, int64_t most_rows,
                     std::optional<int64_t> oldest_waiting) {
  const Lock lock = Enter(Access::kWrite);
  StoredTable& stored = *tables_.at(table);
  Require(most_age >= 0 && most_rows >= 0, "expected an age and a budget of at least 0, got ",
          most_age, " and ", most_rows);
  const int64_t gone = stored.Evict({step_ - most_age, least_seen, most_rows, oldest_waiting});
  Changed();
  return gone;
}

Manifest Store::Current() const {
  Manifest manifest{options_.schema, step_, {}};
  for (const auto& table : tables_) {
    Segments& segments = manifest.tables.emplace_back(table->log().segments());
    std::erase_if(segments, [](const Segment& s) { return s.live == 0; });
  }
  return manifest;
}

Manifest Store::Picture() {
  const Lock lock = Enter(Access::kRead);
  for (const auto& table : tables_) table->Flush();
  WakeReclaimer();
  return Current();
}

Manifest Store::SnapshotPicture(const std::string& name) {
  const Lock lock = Enter(Access::kRead);
  Manifest picture = directory_->ReadSnapshot(name);
  CheckRowBytes(picture);
  return picture;
}

View Store::ViewOf(const Manifest& picture, int64_t table, bool with_rows, uint64_t first_bucket,
                   uint64_t last_bucket) const {
  Shape shape = ShapeAt(table);
  shape.buckets.first = first_bucket;
  shape.buckets.last = last_bucket;
  return {shape, picture.tables.at(table), with_rows, closed_};
}

Manifest Store::CommitLocked() {
  reclaim_failure_ = nullptr;
  WakeReclaimer();
  if (!uncommitted_ && !reclaimed_since_commit_) return {};
  for (const auto& table : tables_) table->Flush();
  // After a failed sync the system may drop the data and report success the next time.
  Irreversibly([&] {
    for (const auto& table : tables_) table->log().Sync();
  });
  Manifest manifest = Current();
  directory_->Prepare(manifest);
  Irreversibly([&] { manifest = directory_->Publish(std::move(manifest)); });
  uncommitted_ = reclaimed_since_commit_ = false;
  return manifest;
}

void Store::Commit() {
  Manifest old;
  const Lock lock = Enter(Access::kWrite);
  old = CommitLocked();
}

void Store::Snapshot(const std::string& name) {
  Manifest old;
  const Lock lock = Enter(Access::kWrite);
  directory_->ExpectSnapshot(name, false);
  old = CommitLocked();
  directory_->SaveSnapshot(name);
}

void Store::Restore(const std::string& name) {
  const Lock lock = Enter(Access::kRecover);
  Manifest manifest = directory_->ReadSnapshot(name);
  manifest.EachSegment([](Segment segment) { segment.Measure(); });  // Errors name its own files.
  manifest = manifest.LinkInto(options_.path);
  // A snapshot that the store could not open again is refused before it replaces anything.
  Tables tables = LoadTables(manifest);
  directory_->Prepare(manifest);
  Irreversibly([&] { directory_->Publish(std::move(manifest)); });
  tables_ = std::move(tables);
  ++generation_;
  last_lookup_.clear();
  step_ = directory_->committed().step;
  Changed();
  broken_.clear();
  uncommitted_ = reclaimed_since_commit_ = false;
  reclaim_failure_ = nullptr;
}

void Store::DeleteSnapshot(const std::string& name) {
  const Lock lock = Enter(Access::kRecover);
  directory_->DeleteSnapshot(name);
}

std::vector<std::string> Store::Snapshots() {
  const Lock lock = Enter(options_.read_only ? Access::kRead : Access::kRecover);
  return directory_->Snapshots();
}

void Store::Close() {
  const std::lock_guard closing(closing_);
  {
    const Lock lock(mutex_);
    const std::lock_guard side(side_mutex_);
    *closed_ = true;
  }
  reclaimer_wakes_.notify_all();
  reclaimed_.notify_all();
  prefetch_moved_.notify_all();
  for (std::thread* thread : {&reclaimer_, &prefetcher_}) {
    if (thread->joinable()) thread->join();
  }
  const Lock lock(mutex_);
  tables_.clear();
  directory_.reset();
}

}  // namespace tbe::store
