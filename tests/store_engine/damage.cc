// Damaged files give an Error or the right data, and nothing worse.
#include <algorithm>
#include <set>

#include "tests/store_engine/disk.h"
#include "tests/store_engine/model.h"
#include "tests/store_engine/tests.h"
#include "xla_ffi/store/checksum.h"
#include "xla_ffi/store/error.h"

namespace tbe::store::test {
namespace {

// Changes a manifest's fields, then repairs its checksum.
void Forge(std::string& manifest, Random& random) {
  for (int64_t left = 1 + random.Below(2); left > 0; --left) {
    // The schema is 8 bytes long, so every field is an aligned word.
    char* const field = &manifest[8 * (3 + random.Below(manifest.size() / 8 - 3))];
    const uint64_t old = tbe::Read<uint64_t>(field), bit = uint64_t{1} << random.Below(64);
    const uint64_t other = tbe::Read<uint64_t>(&manifest[8 * random.Below(manifest.size() / 8)]);
    const uint64_t values[] = {0, old + 1, old - 1, old ^ bit, bit, bit - 1, other, old * 2 + 1};
    tbe::Write(field, values[random.Below(std::size(values))]);
  }
  if (random.OneIn(8)) manifest.resize(24 + random.Below(manifest.size()));
  tbe::Write<uint64_t>(&manifest[16],
                       Checksum(Checksum(0, &manifest[8], 8), &manifest[24], manifest.size() - 24));
}

void Spoil(disk::Image& image, const std::string& path, Random& random) {
  std::string& bytes = image.at(path);
  const int64_t at = random.Below(bytes.size());
  switch (random.Below(6)) {
    case 0:
      return bytes.resize(at);
    case 1:
      return void(image.erase(path));
    case 2:
      return void(bytes = std::next(image.begin(), random.Below(image.size()))->second);
    case 3:
      return void(std::fill(bytes.begin() + at, bytes.end(), 0));
    default:
      bytes[at] ^= 1 << random.Below(8);
  }
}

}  // namespace

void TestDamage(uint64_t seed) {
  Random random(seed);
  Options options = RandomOptions(random, 2);
  options.schema = "8 bytes.";
  State state{0, std::vector<Keyed>(2)}, saved;
  std::set<std::pair<uint64_t, std::string>> written;
  {
    Store store(options);
    for (int i = 0; i < 24; ++i) {
      Step(store, state, random, {random.Word(), 100}, true);
      for (const Keyed& table : state.tables) {
        for (const auto& [key, row] : table) written.emplace(key, row.bytes);
      }
      if (i != 12) continue;
      store.Snapshot("s");
      saved = state;
    }
    store.Commit();
    store.Settle();
  }
  const disk::Image sound = disk::Save();

  for (int i = 0; i < 60; ++i) {
    disk::Image image = sound;
    const bool forged = random.OneIn(2);
    if (forged) {
      Forge(image.at(random.OneIn(2) ? "/store/MANIFEST" : "/store/snapshots/s/MANIFEST"), random);
    } else {
      Spoil(image, std::next(sound.begin(), random.Below(sound.size()))->first, random);
    }
    // A forged manifest can be a sound one of other contents, but never of rows nobody wrote.
    const auto expect = [&](const State& found, const State& right) {
      EXPECT(forged || found == right);
      for (const Keyed& table : found.tables) {
        for (const auto& [key, row] : table)
          EXPECT(row.bytes.empty() || written.contains({key, row.bytes}));
      }
    };
    disk::Load(image);
    options.read_only = random.OneIn(4);
    std::optional<Store> store;
    if (!Thrown<Error>([&] { store.emplace(options); }).empty()) {
      EXPECT(disk::Save() == image);
      ++tally["damaged stores refused"];
      continue;
    }
    const auto attempt = [&](const std::function<void()>& call) {
      const bool fails = !Thrown<Error>(call).empty();
      tally["damage found in use"] += fails;
      return !fails;
    };
    attempt([&] { expect(Contents(*store), state); });
    if (!forged) attempt([&] { Step(*store, state, random, {random.Word(), 100}, false); });
    if (store->Snapshots().empty()) continue;
    // A view does not look for a key that is live twice, and Contents would object to one.
    attempt([&] {
      const Manifest picture = store->SnapshotPicture("s");
      if (!forged) return expect(Contents(*store, picture), saved);
      const View view = WholeView(*store, picture, 0, true);
      const std::vector<int64_t> places(!view.listed().empty());
      view.Read(places, Buffer(view.shape(), 1).rows(), OwnThreads());
    });
    if (options.read_only) {
      EXPECT(disk::Save() == image);
      continue;
    }
    // Whether or not a restore is refused, the store must go on, and open again.
    const bool restored = attempt([&] { store->Restore("s"); });
    store->step();
    attempt([&] { store->Settle(); });
    store.reset();
    const std::string failure = Thrown<Error>([&] { store.emplace(options); });
    EXPECT(failure.empty(), failure);
    attempt([&] { expect(Contents(*store), restored ? saved : state); });
  }
}

}  // namespace tbe::store::test
