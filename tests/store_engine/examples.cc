// Cases that random calls would seldom or never reach.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "tests/store_engine/disk.h"
#include "tests/store_engine/model.h"
#include "tests/store_engine/tests.h"
#include "xla_ffi/store/checksum.h"
#include "xla_ffi/store/error.h"

namespace tbe::store::test {
namespace {

State Filled(Store& store, Random& random) {
  State state{0, {{}}};
  WriteKeys(store, state, random, 0, RandomKeys(random, 200, 400), true);
  return state;
}

}  // namespace

// The known values are those of RFC 3720, B.4.
void TestChecksums(uint64_t seed) {
  std::string rising(32, '\0');
  std::iota(rising.begin(), rising.end(), 0);
  const std::pair<std::string, uint32_t> known[] = {{std::string(32, '\0'), 0x8a9136aa},
                                                    {std::string(32, '\xff'), 0x62a8ab43},
                                                    {rising, 0x46dd794e},
                                                    {{rising.rbegin(), rising.rend()}, 0x113fdb5c}};
  for (const auto& [bytes, checksum] : known) {
    EXPECT(Checksum(0, bytes.data(), 32) == checksum);
    // The version for CPUs without the instruction, which only a unity build can reach.
    EXPECT(~AddBytes(~0u, reinterpret_cast<const uint8_t*>(bytes.data()), 32) == checksum);
  }
  EXPECT(Checksum(0, "123456789", 9) == 0xe3069283);

  Random random(seed);
  std::vector<uint8_t> bytes;
  for (uint32_t bitwise = ~0u; bytes.size() < 2000;) {
    bitwise ^= bytes.emplace_back(random.Word());
    for (int bit = 0; bit < 8; ++bit) bitwise = bitwise >> 1 ^ (bitwise & 1 ? 0x82f63b78 : 0);
    const int64_t size = bytes.size(), cut = random.Below(size);
    EXPECT(Checksum(Checksum(0, &bytes[0], cut), &bytes[cut], size - cut) == ~bitwise);
    EXPECT(AddBytes(~0u, &bytes[0], size) == bitwise);
  }
}

void TestRefusals(uint64_t seed) {
  Random random(seed);
  const Options options = PlainOptions(4);
  Options reading = options, other = options;
  reading.read_only = true;
  other.schema = "other";
  const auto refused = [](const Options& with, const char* why) {
    const disk::Image before = disk::Save();
    const std::string failure = Thrown<Error>([&] { Store store(with); });
    EXPECT(Has(failure, why) && disk::Save() == before, failure);
  };
  State state;
  {
    Store store(options);
    state = Filled(store, random);
    store.Commit();
    store.Settle();
    refused(options, "in use");
    refused(reading, "in use");
    EXPECT(Has(Thrown<std::invalid_argument>([&] { store.SetStep(-1); }), "step"));
    EXPECT(Has(Thrown<std::invalid_argument>([&] { store.Evict(0, 9, 0, -1); }), "got"));
    for (const char* name : {"", "..", "a/b"})
      EXPECT(Has(Thrown<std::invalid_argument>([&] { store.Snapshot(name); }), "name"));

    // A step that fails half way is never committed.
    const std::string failure = Thrown<Error>([&] {
      Store::Session session(store, true, OwnThreads());
      uint64_t key = state.tables[0].begin()->first;
      int32_t line = 0;
      session.Fetch({{0, &key, &line, 1}}, false);
      session.Train([&](auto&) -> bool {
        *session.cache(0).rows().Part(0, line) ^= 1;
        throw Error("half way");
      });
    });
    EXPECT(failure == "half way" && Has(Thrown<Error>([&] { store.Commit(); }), "half way"));
    store.Close();
    EXPECT(Has(Thrown<Error>([&] { store.Commit(); }), "closed"));
    EXPECT(Has(Thrown<Error>([&] { store.Prefetch(0, {1}); }), "closed"));
  }
  {
    Store first(reading), second(reading);
    EXPECT(Contents(first) == state && Contents(second) == state);
    EXPECT(Has(Thrown<Error>([&] { first.SetStep(1); }), "read_only"));
    refused(options, "in use");
  }
  refused(other, "other tables");
  refused(PlainOptions(5), "expected rows of 20 bytes");
  disk::Image image = disk::Save();
  image["/store/MANIFEST"][8] = 2;
  disk::Load(image);
  refused(options, "format version 2");
  image.erase("/store/MANIFEST");
  disk::Load(image);
  refused(options, "is missing");
  disk::Load({{"/store/notes.txt", "mine"}});
  refused(options, "notes.txt");
}

// A deletion is killed or fails at its sync, the leftovers are cleared, and then the power goes.
void TestHalfDeletedSnapshot(uint64_t seed) {
  Random random(seed);
  for (int i = 0; i < 40; ++i) {
    disk::Format(random.Word());
    std::optional<Store> store(PlainOptions(4));
    const State state = Filled(*store, random);
    store->Snapshot("a");
    store->Snapshot("b");
    store->Settle();
    const bool killed = i % 2;
    disk::Inject(killed ? disk::Faults{1, disk::Faults::Kind::kRenamed} : disk::Faults{.syncs = 1});
    EXPECT(!Thrown<Error>([&] { store->DeleteSnapshot("a"); }).empty());
    if (killed) {
      store.reset();
      disk::Restart(false);
      store.emplace(PlainOptions(4));
    } else {
      Thrown<Error>([&] { store->DeleteSnapshot("b"); });
    }
    store.reset();
    disk::Restart(true);
    store.emplace(PlainOptions(4));
    for (const std::string& name : store->Snapshots()) {
      const std::string failure =
          Thrown<Error>([&] { EXPECT(Contents(*store, store->SnapshotPicture(name)) == state); });
      EXPECT(failure.empty(), failure);
    }
  }
}

// The life of a store and a snapshot, with each allocation or file-system call failing in turn.
void TestEachFailure(uint64_t seed) {
  Random random(seed);
  enum Fault { kMemory, kError, kStop };
  for (const Fault fault : {kMemory, kError, kStop}) {
    for (int64_t at = 1, fails = 1; fails; ++at) {
      disk::Format(random.Word());
      const int64_t injected = disk::Injected();
      disk::Inject(fault == kMemory ? disk::Faults{.no_memory_at = at}
                                    : disk::Faults{.stop_at = at, .goes_on = fault == kError});
      std::optional<Store> store;
      const State empty{0, {{}}};
      State saved = empty, later;
      // After a call that returns, the store holds that call's state, or the next one's.
      const State* const states[] = {&empty, &saved, &later, &saved, &saved, &saved};
      int done = 0;
      Thrown<Error>([&] {
        Scarce([&] { store.emplace(PlainOptions(1)); });
        WriteKeys(*store, saved, random, 0, {1, 2, 3}, true);
        Scarce([&] { store->Snapshot("s"), ++done; });
        WriteKeys(*store, later = saved, random, 0, {3, 4}, true);
        Scarce([&] {
          store->Commit(), ++done;
          store->Restore("s"), ++done;
          store->DeleteSnapshot("s"), ++done;
        });
      });
      store.reset();
      fails = disk::Injected() - injected;
      disk::Restart(fault == kStop || random.OneIn(2));
      const std::string failure = Thrown<std::exception>([&] {
        store.emplace(PlainOptions(1));
        const State found = Contents(*store);
        EXPECT(found == *states[done] || found == *states[done + 1]);
        const std::vector<std::string> names = store->Snapshots();
        EXPECT(done == 0 || done == 3 || names.empty() == (done == 4));
        for (const std::string& name : names)
          EXPECT(name == "s" && Contents(*store, store->SnapshotPicture(name)) == saved);
      });
      EXPECT(failure.empty(), "fault ", fault, " at ", at, ": ", failure);
    }
  }
}

// The reclaimer must drop what it was copying when a restore replaces the tables.
void TestRestoreWhileReclaiming(uint64_t seed) {
  Random random(seed);
  Store store(PlainOptions(4));
  const State saved = Filled(store, random);
  store.Snapshot("s");
  disk::Inject({.slow_background = true});
  const std::jthread urger([&](std::stop_token stop) {
    while (!stop.stop_requested()) store.Settle();
  });
  for (int i = 0; i < 30; ++i) {
    for (int64_t writes = 2 + random.Below(3); writes > 0; --writes) Filled(store, random);
    usleep(random.Below(3000));
    store.Restore("s");
    store.Settle();
    EXPECT(Contents(store) == saved);
  }
}

// Writers that always wait for the lock must not keep Settle waiting for ever.
void TestSettleBesideWriters(uint64_t) {
  Store store(PlainOptions(4));
  std::atomic<bool> settled = false;
  std::vector<std::thread> writers;
  for (int i = 0; i < 4; ++i) {
    writers.emplace_back([&] {
      for (int steps = 0; !settled; ++steps) {
        EXPECT(steps < 2000);
        Store::Session session(store, true, OwnThreads());
        session.Train([](auto&) { return usleep(200), true; });
      }
    });
  }
  while (store.step() < 20) {
  }
  for (int i = 0; i < 3; ++i) store.Settle();
  settled = true;
  for (std::thread& writer : writers) writer.join();
}

// A forked child that drops its copy of a picture must leave the parent's files alone.
void TestFork(uint64_t seed) {
  Random random(seed);
  Manifest picture;
  {
    Store store(PlainOptions(4));
    Filled(store, random);
    picture = store.Picture();
  }
  const int64_t bytes = disk::BytesIn(kPath);
  const pid_t child = fork();
  if (child == 0) {
    picture = {};
    std::_Exit(disk::BytesIn(kPath) != bytes);
  }
  int status = -1;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
  picture = {};
  EXPECT(disk::BytesIn(kPath) < bytes);
}

// The index's size as it grows and shrinks, and a budget among more rows than Evict sorts at once.
void TestLargeTable(uint64_t) {
  constexpr int64_t kBatch = 50'000, kRows = 24 * kBatch, kBudget = (1 << 20) + 1000;
  Store store(PlainOptions(1));
  const auto expect_small = [&](int64_t rows) {
    const TableStats stats = store.Stats()[0];
    EXPECT(stats.rows == rows && stats.index_bytes < 32 * rows, stats.index_bytes, " for ", rows);
  };
  // All but the last batch tie in step and count, and their keys share 32 bits, so the selection
  // has to go deep. The oldest are then the lowest keys.
  const Buffer buffer(store.ShapeAt(0), kBatch);
  for (int64_t rows = 0; rows < kRows; expect_small(rows)) {
    std::vector<Entry> entries(kBatch);
    for (Entry& entry : entries) {
      entry = {static_cast<uint64_t>(rows), 0, rows >= kRows - kBatch, 1};
      ++rows;
    }
    store.Write(0, entries, &buffer.rows());
  }
  int64_t rows = kRows;
  for (const int64_t budget : {kBudget, int64_t{620'000}, int64_t{570'000}, kBatch}) {
    EXPECT(store.Evict(0, INT64_MAX, 0, budget) == rows - budget);
    expect_small(rows = budget);
    const uint64_t first = kRows - budget;
    std::vector<uint64_t> keys{0, first - 1, first, kRows - 1};
    while (keys.size() < kBatch / 4) keys.push_back(Mix(budget, keys.size()) % kRows);
    bool found[kBatch];
    store.Read(0, keys, buffer.rows(), found);
    for (size_t i = 0; i < keys.size(); ++i) EXPECT(found[i] == (keys[i] >= first), keys[i]);
  }
  store.Commit();
  store.Settle();
  EXPECT(disk::BytesIn(kPath) < 2 * store.Stats()[0].live_bytes);
}

}  // namespace tbe::store::test
