// Random calls against the model: alone, with crashes, and with errors as well.
#include <algorithm>

#include "tests/store_engine/disk.h"
#include "tests/store_engine/model.h"
#include "tests/store_engine/tests.h"
#include "xla_ffi/store/error.h"

namespace tbe::store::test {
namespace {

class Driver {
 public:
  enum class Trouble { kNone, kCrashes, kErrors };

  Driver(uint64_t seed, Trouble trouble)
      : random_(seed),
        trouble_(trouble),
        options_(RandomOptions(random_, 1 + random_.Below(3))),
        range_(random_.Among({12, 100, 400})),
        state_{0, std::vector<Keyed>(options_.shapes.size())},
        commits_{state_} {}

  void Run() {
    Reopen();
    for (int i = 0; i < 200; ++i) {
      if (trouble_ != Trouble::kNone && random_.OneIn(4)) disk::Inject(RandomFaults());
      const int64_t injected = disk::Injected();
      try {
        Call();
      } catch (const Error& error) {
        EXPECT(disk::Injected() > injected || Broken(), error.what());
        if (!disk::Stopped()) ++tally[Broken() ? "calls on a broken store" : "failed calls"];
        tally["calls without memory"] += error.code == ENOMEM;
        if (random_.OneIn(2)) Verify();
      }
      if (disk::Stopped() || (Broken() && random_.OneIn(2))) Reopen();
    }
    Verify();
    Reopen();
  }

 private:
  struct Saved {
    State state;
    bool certain;  // If not, a call that makes or deletes it failed. It is whole or absent.
  };

  struct Held {
    Manifest picture;
    State state;
  };

  disk::Faults RandomFaults() {
    using enum disk::Faults::Kind;
    switch (random_.Below(trouble_ == Trouble::kErrors ? 16 : 6)) {
      case 0:
        return {1 + random_.Below(150), kAny};
      case 1:
        return {1 + random_.Below(40), kChange};
      case 2:
        return {1 + random_.Below(10), kSync};
      case 3:
        return {1 + random_.Below(2), kRenamed};
      case 4:
        return {.slow_background = true};
      case 6:
      case 7:
        return {.free_bytes = random_.Among({0, 100, 1000, 5000})};
      case 8:
      case 9:
        return {.reads = random_.Among({2, 10, 40})};
      case 10:
        return {.syncs = random_.Among({2, 10})};
      case 11:
        return {.others = random_.Among({5, 40})};
      case 12:
      case 13:
        return {.no_memory_at = 1 + random_.Below(random_.Among({10, 50, 250}))};
      case 14:
        return {.stop_at = 1, .counted = kRenamed, .goes_on = true};
      default:
        return {};
    }
  }

  bool Broken() {
    if (Thrown<Error>([&] { store_->step(); }).empty()) return false;
    EXPECT(disk::Injected() > injected_at_open_);
    return true;
  }

  void Call() {
    const int64_t table = random_.Below(options_.shapes.size()), choice = random_.Below(100);
    const auto keys = [&] {
      return OwnedKeys(random_, options_.shapes[table], random_.Among({0, 3, 30, 150}), range_);
    };
    if (choice < 38) return LookUpOrTrain();
    if (choice < 50) return WriteKeys(*store_, state_, random_, table, keys(), !random_.OneIn(5));
    if (choice < 54) return ReadKeys(*store_, state_, table, keys());
    if (choice < 58) return store_->Prefetch(table, keys());
    if (choice < 63) return Evict(table);
    if (choice < 73) return Committing([&] { store_->Commit(); });
    if (choice < 77) return Settle();
    if (choice < 89) return CallOnSnapshot(Text("s", random_.Below(3)));
    if (choice < 94) return CheckHeld(table);
    if (choice < 97) return Verify();
    if (choice < 99) return Reopen();
    const int32_t step = random_.Below(50);
    store_->SetStep(step);
    state_.step = step;
  }

  // A step often has the keys of the last lookup, whose lines the store remembers.
  void LookUpOrTrain() {
    const Batch fresh{random_.Word(), range_};
    const int64_t kind = random_.Below(5);
    if (kind == 0) return Step(*store_, state_, random_, fresh, true);
    if (kind > 2) Step(*store_, state_, random_, looked_up_ = fresh, false);
    if (kind < 4) Step(*store_, state_, random_, looked_up_, true);
  }

  void Evict(int64_t table) {
    const int64_t rules = random_.Below(8);
    EvictKeys(*store_, state_, table, rules & 1 ? random_.Below(12) : INT64_MAX,
              rules & 2 ? random_.Below(5) : 0,
              rules & 4 ? random_.Among({0, 1, range_ / 4, range_ / 2}) : INT64_MAX);
  }

  void Committing(const std::function<void()>& call) {
    const bool was_broken = Broken();
    try {
      Scarce(call);
    } catch (const Error&) {
      if (was_broken) throw;
      if (!store_->HasUncommitted()) {
        commits_ = {state_};
      } else if (Broken()) {
        commits_.push_back(state_);
      }
      throw;
    }
    EXPECT(!store_->HasUncommitted());
    commits_ = {state_};
  }

  void Settle() {
    const std::string failure = Thrown<Error>([&] { store_->Settle(); });
    if (disk::Injected() > injected_at_open_) return;
    EXPECT(failure.empty(), failure);
    if (store_->HasUncommitted() || held_) return;
    int64_t live = 0, on_disk = 0;
    for (const TableStats& stats : store_->Stats()) {
      live += stats.live_bytes;
      on_disk += stats.disk_bytes;
      EXPECT(stats.disk_bytes <= 2 * stats.live_bytes + TBE_LEAST_SEGMENT_BYTES / 128);
    }
    const int64_t manifest = File(Text(kPath, "/", kManifestName), File::Mode::kRead).Size();
    // The reclaimer of the tables that a restore replaced may have added to a shared file since.
    const int64_t real = disk::BytesIn(kPath) - manifest;
    EXPECT(real == on_disk || restored_, real, " bytes, counted as ", on_disk);
    tally["checks of the disk's size"] += live > 0;
  }

  void CallOnSnapshot(const std::string& name) {
    if (!std::ranges::count(store_->Snapshots(), name)) {
      EXPECT(!snapshots_.contains(name) || !snapshots_[name].back().certain);
      snapshots_[name].push_back({state_, false});
      Committing([&] { store_->Snapshot(name); });
      snapshots_[name] = {{state_, true}};
    } else if (random_.OneIn(2)) {
      for (Saved& saved : snapshots_.at(name)) saved.certain = false;
      Scarce([&] { store_->DeleteSnapshot(name); });
      snapshots_.erase(name);
    } else {
      const State saved = CheckSnapshot(name);
      try {
        Scarce([&] { store_->Restore(name); });
      } catch (const Error&) {
        if (Broken()) commits_.push_back(saved);
        throw;
      }
      commits_ = {state_ = saved};
      restored_ = true;
      ++tally["restores"];
    }
  }

  // A snapshot opens as a store of its own.
  State CheckSnapshot(const std::string& name) {
    Options options = options_;
    options.path = Text(kPath, "/snapshots/", name);
    options.read_only = true;
    Store reader(options);
    const State found = Contents(reader);
    EXPECT(snapshots_.contains(name) && std::ranges::count(snapshots_[name], found, &Saved::state));
    return found;
  }

  // A picture stays as it was, whatever has happened since.
  void CheckHeld(int64_t table) {
    Held now{store_->Picture(), state_};
    if (!held_) return void(held_ = now);
    const Held old = *std::exchange(held_, std::nullopt);
    EXPECT(Contents(*store_, old.picture) == old.state);
    View view = WholeView(*store_, now.picture, table, true);
    const std::vector<uint64_t> gone = view.Subtract(WholeView(*store_, old.picture, table, true));

    // What is gone and what has changed must turn the old rows into the new.
    const auto admitted = [](Keyed rows) {
      std::erase_if(rows, [](const auto& pair) { return pair.second.bytes.empty(); });
      return rows;
    };
    Keyed rows = admitted(old.state.tables[table]);
    for (const uint64_t key : gone) EXPECT(rows.erase(key));
    const Buffer buffer(view.shape(), 1);
    for (int64_t i = 0; i < std::ssize(view.listed()); ++i) {
      const Entry& entry = view.listed()[i].entry;
      view.Read({&i, 1}, buffer.rows(), OwnThreads());
      const Row row{BytesOf(buffer.rows(), 0), entry.step, entry.seen};
      EXPECT(row.bytes.size() < 8 || rows[entry.key] != row);  // Short ones match by chance.
      rows[entry.key] = row;
    }
    EXPECT(rows == admitted(state_.tables[table]));
  }

  void Verify() {
    disk::Inject({});
    if (disk::Stopped()) return;
    const std::string failure = Thrown<Error>([&] {
      const std::vector<TableStats> all = store_->Stats();
      EXPECT(Contents(*store_) == state_);
      int64_t cached = 0;
      for (size_t t = 0; t < all.size(); ++t) {
        const int64_t waiting = std::ranges::count_if(
            state_.tables[t], [](const auto& pair) { return pair.second.bytes.empty(); });
        EXPECT(all[t].waiting_keys == waiting);
        EXPECT(all[t].rows == std::ssize(state_.tables[t]) - waiting);
        cached += all[t].cache_bytes;
      }
      // A cache that cannot write stays large.
      EXPECT(cached <= options_.cache_bytes || disk::Injected() > injected_at_open_);
    });
    EXPECT(failure.empty() || Broken(), failure);
  }

  void Close() {
    if (trouble_ != Trouble::kNone && random_.OneIn(2)) disk::Stop();
    urger_ = {};
    store_.reset();
    if (random_.OneIn(2)) held_.reset();  // Or it outlives its store, and must do no harm.
    if (!disk::Stopped()) return;
    held_.reset();
    const bool power_cut = random_.OneIn(2);
    ++tally[power_cut ? "power cuts" : "kills"];
    tally["crashes in background threads"] += disk::StoppedInBackground();
    disk::Restart(power_cut);
  }

  // Opening may crash or fail too.
  void Reopen() {
    do {
      Close();
      const bool troubled = trouble_ != Trouble::kNone && random_.OneIn(3);
      disk::Inject(troubled ? RandomFaults() : disk::Faults{});
      options_.cache_bytes = RandomOptions(random_, 0).cache_bytes;
      injected_at_open_ = disk::Injected();
      restored_ = false;
      const std::string failure = Thrown<Error>([&] {
        Scarce([&] { store_.emplace(options_); });
        held_.reset();
        CheckOpened();
      });
      if (failure.empty()) break;
      EXPECT(disk::Injected() > injected_at_open_, failure);
    } while (true);
    if (random_.OneIn(2)) return;
    urger_ = std::jthread([this](std::stop_token stop) {
      while (!stop.stop_requested()) {
        Thrown<Error>([&] { store_->Settle(); });
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
    });
  }

  // Whatever it shows must last from now on.
  void CheckOpened() {
    state_ = Contents(*store_);
    EXPECT(std::ranges::count(commits_, state_), "opened at step ", state_.step);
    if (commits_.front() != commits_.back())
      ++tally[state_ == commits_.front() ? "unfinished commits lost" : "unfinished commits kept"];
    commits_ = {state_};
    std::map<std::string, std::vector<Saved>> found;
    for (const std::string& name : store_->Snapshots()) found[name] = {{CheckSnapshot(name), true}};
    for (const auto& [name, all] : snapshots_) EXPECT(found.contains(name) || !all.back().certain);
    snapshots_ = found;
  }

  Random random_;
  const Trouble trouble_;
  Options options_;
  const int64_t range_;
  Batch looked_up_{0, 1};
  State state_;
  std::vector<State> commits_;  // The last acknowledged, then those that were cut short.
  std::map<std::string, std::vector<Saved>> snapshots_;
  std::optional<Held> held_;
  std::optional<Store> store_;
  std::jthread urger_;  // Cuts the reclaimer's rests short, so that it overlaps more calls.
  int64_t injected_at_open_ = 0;
  bool restored_ = false;
};

}  // namespace

void TestCalls(uint64_t seed) { Driver(seed, Driver::Trouble::kNone).Run(); }
void TestCrashes(uint64_t seed) { Driver(seed, Driver::Trouble::kCrashes).Run(); }
void TestErrors(uint64_t seed) { Driver(seed, Driver::Trouble::kErrors).Run(); }

}  // namespace tbe::store::test
