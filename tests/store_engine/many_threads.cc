// Threads that train, read, commit and snapshot at once, until a crash or a close stops them.
#include "tests/store_engine/disk.h"
#include "tests/store_engine/model.h"
#include "tests/store_engine/tests.h"
#include "xla_ffi/store/error.h"

namespace tbe::store::test {

void TestThreads(uint64_t seed) {
  Random random(seed);
  const Options options = RandomOptions(random, 1 + random.Below(3));
  const int64_t range = random.Among({30, 200});
  std::optional<Store> store(options);
  State state{0, std::vector<Keyed>(options.shapes.size())};
  std::vector<State> history{state};  // By step. The store's lock guards both.
  std::vector<State> pictures;
  int32_t committed = 0;
  std::vector<int32_t> snapshots;  // The least step of each.
  std::atomic<bool> closing = false;

  std::vector<std::thread> threads;
  const auto repeat = [&](std::function<void(Random&)> call) {
    threads.emplace_back([&, call, own = Random(random.Word())]() mutable {
      const std::string failure = Thrown<Error>([&] {
        while (!disk::Stopped()) call(own);
      });
      EXPECT(disk::Stopped() || closing, failure);
    });
  };
  for (int i = 0; i < 2; ++i) {
    repeat([&](Random& own) {
      Step(*store, state, own, {own.Word() % 8, range}, !own.OneIn(4),
           [&] { history.push_back(state); });
    });
  }
  repeat([&](Random& own) {
    const int32_t step = store->step();
    if (own.OneIn(4)) {
      store->Snapshot(Text(snapshots.size()));
      snapshots.push_back(step);
    } else {
      store->Commit();
    }
    committed = step;
    if (own.OneIn(3)) store->Settle();
  });
  repeat([&](Random& own) {
    const int64_t table = own.Below(options.shapes.size());
    store->Prefetch(table, RandomKeys(own, 50, range));
    store->Stats();
    store->Evict(table, INT64_MAX, 0, INT64_MAX);
    pictures.push_back(Contents(*store));
  });

  for (const int64_t steps = 10 + random.Below(60); store->step() < steps;) {
  }
  const bool crashes = !random.OneIn(3);
  if (crashes) {
    disk::Inject({1 + random.Below(100), disk::Faults::Kind::kChange});
  } else {
    closing = true;
    store->Close();
  }
  for (std::thread& thread : threads) thread.join();
  store.reset();
  disk::Restart(!random.OneIn(3));

  store.emplace(options);
  const auto expect_from = [&](int32_t least, const State& found) {
    EXPECT(least <= found.step && found.step < std::ssize(history));
    EXPECT(found == history[found.step]);
  };
  expect_from(committed, Contents(*store));
  for (const State& picture : pictures) expect_from(0, picture);
  for (size_t i = 0; i < snapshots.size(); ++i)
    expect_from(snapshots[i], Contents(*store, store->SnapshotPicture(Text(i))));
  tally["steps beside other threads"] += state.step;
}

}  // namespace tbe::store::test
