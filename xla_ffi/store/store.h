// The row store. Every call is thread-safe.
//
// One mutex guards all state, and a call holds it throughout. Two background threads take it only
// briefly, and do their I/O without it: one reclaims dead records, and one prefetches.
#pragma once

#include <deque>
#include <exception>
#include <thread>

#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/store/directory.h"
#include "xla_ffi/store/fair_mutex.h"
#include "xla_ffi/store/found_lines.h"
#include "xla_ffi/store/own_threads.h"
#include "xla_ffi/store/recorded.h"
#include "xla_ffi/store/table.h"
#include "xla_ffi/store/view.h"

namespace tbe::store {

struct Options {
  std::string path;
  std::string schema;  // Must equal that of an existing store.
  std::vector<Shape> shapes;
  int64_t cache_bytes;
  bool read_only;
};

struct TableStats : Counters {
  int64_t cache_bytes, index_bytes, live_bytes, disk_bytes, bytes_written;
};

class Store {
 public:
  explicit Store(Options options);
  ~Store();  // Closes without committing.

  const Options& options() const { return options_; }
  const Shape& ShapeAt(int64_t table) const;  // Throws if there is no such table.

  // Holds the store for one lookup or step, whose kernels work on the cache's lines.
  class Session {
   public:
    Session(Store& store, bool writes, const cpu::Threads& threads);
    ~Session();

    int32_t step() const { return store_.step_; }
    uint64_t version() const { return store_.version_; }  // Changes whenever a row may have.
    const Cache& cache(int64_t table) const { return store_.tables_[table]->cache(); }

    // Brings every key into the cache, past its size if need be. Call it once.
    void Fetch(std::vector<Request> given, bool for_lookup);
    // Runs update(stepped), which steps the fetched lines, passes each to `stepped` once and
    // returns true, or touches none and returns false. If it throws, the store refuses all further
    // work.
    void Train(const std::function<bool(const cpu::Stepped&)>& update);

   private:
    void Trim();
    void LoadMisses(const std::vector<StoredTable::Misses>& misses);

    Store& store_;
    const cpu::Threads& threads_;
    std::unique_lock<FairMutex> lock_;
  };

  int32_t step();
  void SetStep(int32_t step);
  bool HasUncommitted();
  std::vector<TableStats> Stats();

  // As in StoredTable, for keys of the store's own buckets. Write sets the entries' versions.
  void Read(int64_t table, std::span<const uint64_t> keys, Rows out, bool* found);
  void Write(int64_t table, std::vector<Entry> entries, const Rows* rows);
  int64_t Evict(int64_t table, int64_t most_age, int64_t least_seen, int64_t most_rows,
                std::optional<int64_t> oldest_waiting = {});
  // Returns at once. Only the system's page cache is filled, so nothing fetched can be stale.
  void Prefetch(int64_t table, std::vector<uint64_t> keys);

  // The step and every table's segments, cached rows included, for views.
  Manifest Picture();
  Manifest SnapshotPicture(const std::string& name);
  View ViewOf(const Manifest& picture, int64_t table, bool with_rows, uint64_t first_bucket,
              uint64_t last_bucket) const;

  void Commit();
  // Waits until there is nothing to reclaim or prefetch.
  void Settle();
  void Snapshot(const std::string& name);  // Commits first.
  void Restore(const std::string& name);   // And commits that.
  void DeleteSnapshot(const std::string& name);
  std::vector<std::string> Snapshots();
  void Close();  // Without committing. It may be called again.

  bool closed() const { return *closed_; }
  const std::shared_ptr<Recorded>& recorded() const { return recorded_; }

 private:
  using Lock = std::unique_lock<FairMutex>;
  enum class Access { kRead, kWrite, kRecover };

  // Locks, and throws unless the store is open, sound and allows the access.
  Lock Enter(Access access);
  void Check(Access access) const;
  // Enter(kWrite), once the reclaimer has caught up.
  Lock EnterToAppend();
  void CheckKey(int64_t table, uint64_t key) const;
  using Tables = std::vector<std::unique_ptr<StoredTable>>;
  // Throws if the manifest does not fit this store's tables.
  void CheckRowBytes(const Manifest& manifest) const;
  Tables LoadTables(Manifest manifest) const;
  // Runs fn, after whose failure only the last commit can be trusted.
  void Irreversibly(const std::function<void()>& fn);
  Manifest Current() const;  // Without dirty rows.
  // Returns the commit before, to be destroyed without the lock.
  Manifest CommitLocked();
  void Changed();

  // background.cc.
  void ReclaimForever();
  bool ReclaimOne(Lock& lock);
  bool MoveLive(Lock& lock, int64_t table, int64_t number, const Segment& victim);
  void PrefetchForever();
  void WakeReclaimer();

  const Options options_;
  const std::shared_ptr<std::atomic<bool>> closed_ = std::make_shared<std::atomic<bool>>();
  const std::shared_ptr<Recorded> recorded_ = std::make_shared<Recorded>();
  std::mutex closing_;  // Held throughout Close.

  FairMutex mutex_;
  std::optional<Directory> directory_;
  Tables tables_;
  std::vector<int64_t> quotas_;          // Of each table's cache, in lines.
  std::vector<FoundLines> last_lookup_;  // One for each of its requests.
  int32_t step_ = 0;
  uint64_t version_ = RandomWord();
  uint64_t generation_ = 0;  // Counts replacements of tables_.
  bool uncommitted_ = false;
  std::string broken_;  // Why no more work is taken, if so.

  std::condition_variable_any reclaimer_wakes_, reclaimed_;
  bool reclaim_due_ = true, resting_ = false;
  bool reclaimed_since_commit_ = false;
  uint64_t rests_ = 0;                  // How often the reclaimer has run out of work.
  std::exception_ptr reclaim_failure_;  // Reclaiming pauses until the next commit.

  std::mutex side_mutex_;  // Guards what follows, which callers must not wait long for.
  std::deque<std::pair<int64_t, std::vector<uint64_t>>> to_prefetch_;
  int64_t keys_to_prefetch_ = 0;  // Those in hand included.
  std::condition_variable prefetch_moved_;

  std::thread reclaimer_, prefetcher_;
};

}  // namespace tbe::store
