#include "tests/store_engine/model.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <tuple>

#include "xla_ffi/common/fault.h"

namespace tbe::store::test {
namespace {

// What a lookup gives.
std::string ValueOf(const Shape& shape, const Keyed& table, uint64_t key) {
  if (const auto at = table.find(key); at != table.end() && !at->second.bytes.empty())
    return at->second.bytes;
  const Buffer first(shape, 1);
  first.rows().Initialize(0, key);
  return BytesOf(first.rows(), 0);
}

// Stands in for an optimizer. A lost, repeated or reordered update shows in every byte.
std::string Updated(std::string bytes, uint64_t salt) {
  for (char& byte : bytes) byte = static_cast<char>((salt = Mix(salt, byte)) >> 56);
  return bytes;
}

struct Feature {
  int64_t table;
  std::vector<uint64_t> keys;
  std::vector<int32_t> given, lines;
};

}  // namespace

Buffer::Buffer(const Shape& shape, int64_t count) : rows_{&shape, {}} {
  for (int p = 0; p < kParts; ++p) {
    parts_[p].resize(count * shape.part_bytes[p]);
    rows_.parts[p] = parts_[p].data();
  }
}

std::string BytesOf(const Rows& rows, int64_t row) {
  std::string bytes(rows.shape->row_bytes(), '\0');
  rows.Pack(row, bytes.data());
  return bytes;
}

Options PlainOptions(int32_t dim) {
  const Shape shape{dim, Format::kFloat32, {4 * dim, 0, 0}, {1, 0, 0, 0}, 7, 0.1f, 0};
  return {kPath, "schema", {shape}, 1 << 12, false};
}

Options RandomOptions(Random& random, int64_t tables) {
  Options options{kPath, "schema", {}, random.Among({0, 300, 4000, 20000, 1 << 30}), false};
  while (std::ssize(options.shapes) < tables) {
    Shape& shape = options.shapes.emplace_back(PlainOptions(1).shapes[0]);
    shape.dim = random.Among({1, 3, 8, 21});
    shape.format = static_cast<Format>(random.Below(3));
    shape.part_bytes = {shape.dim * (shape.format == Format::kFloat32 ? 4 : 2),
                        4 * random.Among({0, 1, shape.dim}), 4 * random.Among({0, 0, 1})};
    const Buckets buckets[] = {{1, 0, 0, 0}, {7, 0, 0, 6}, {7, 0, 1, 5}, {4, 1ul << 62, 0, 2}};
    shape.buckets = buckets[random.Below(4)];
    shape.seed = random.Word();
    shape.admit_after = random.Among({0, 1, 2, 4});
  }
  return options;
}

std::vector<uint64_t> RandomKeys(Random& random, int64_t count, int64_t range) {
  std::vector<uint64_t> keys(count);
  for (uint64_t& key : keys) {
    const uint64_t n = random.Below(random.OneIn(2) ? range : range / 8 + 1);
    key = std::array{n / 4, ~(n / 4), n / 4 + (1ul << 63), Mix(0, n)}[n % 4];
  }
  return keys;
}

std::vector<uint64_t> OwnedKeys(Random& random, const Shape& shape, int64_t count, int64_t range) {
  std::vector<uint64_t> keys = RandomKeys(random, count, range);
  std::erase_if(keys, [&](uint64_t key) { return !shape.buckets.Owns(key); });
  return keys;
}

View WholeView(const Store& store, const Manifest& picture, int64_t table, bool with_rows) {
  const Buckets& buckets = store.ShapeAt(table).buckets;
  return store.ViewOf(picture, table, with_rows, buckets.first, buckets.last);
}

State Contents(const Store& store, const Manifest& picture) {
  State state{picture.step, std::vector<Keyed>(picture.tables.size())};
  for (size_t t = 0; t < state.tables.size(); ++t) {
    for (const bool with_rows : {false, true}) {
      const View view = WholeView(store, picture, t, with_rows);
      std::vector<int64_t> places(with_rows * view.listed().size());
      std::iota(places.begin(), places.end(), 0);
      const Buffer buffer(view.shape(), places.size());
      view.Read(places, buffer.rows(), OwnThreads());
      std::pair<uint64_t, uint64_t> last;
      for (size_t i = 0; i < view.listed().size(); ++i) {
        const Entry& entry = view.listed()[i].entry;
        const std::pair order(view.shape().buckets.Of(entry.key), entry.key);
        EXPECT(i == 0 || last < order);
        last = order;
        const Row row{with_rows ? BytesOf(buffer.rows(), i) : "", entry.step, entry.seen};
        EXPECT(state.tables[t].emplace(entry.key, row).second);
      }
    }
  }
  return state;
}

void Step(Store& store, State& state, Random& random, Batch batch, bool trains,
          const std::function<void()>& then) {
  Random fixed(batch.seed);
  std::deque<Feature> features(fixed.Below(5));
  std::vector<Request> requests;
  for (auto& [table, keys, given, lines] : features) {
    table = fixed.Below(store.options().shapes.size());
    keys = RandomKeys(fixed, fixed.Among({0, 1, 5, 20, 20, 90}), batch.range);
    const bool padded = random.OneIn(4);
    for (size_t i = 0; i < keys.size(); ++i)
      given.push_back(padded && random.OneIn(8) ? random.Among({-1, kSpoilt, INT32_MIN}) : 0);
    lines = given;
    requests.push_back({table, keys.data(), lines.data(), std::ssize(keys)});
  }
  Store::Session session(store, trains, OwnThreads());
  Scarce([&] { session.Fetch(requests, !trains); });
  EXPECT(session.step() == state.step);

  std::map<std::pair<int64_t, uint64_t>, std::vector<int32_t>> uses;  // Of each table's keys.
  for (const auto& [table, keys, given, lines] : features) {
    const Shape& shape = store.ShapeAt(table);
    for (size_t i = 0; i < keys.size(); ++i) {
      if (given[i] < 0 || !shape.buckets.Owns(keys[i])) {
        EXPECT(lines[i] == (given[i] < 0 ? given[i] : Request::kForeign));
        continue;
      }
      const Cache& cache = session.cache(table);
      EXPECT(0 <= lines[i] && lines[i] < cache.size() && cache.keys()[lines[i]] == keys[i]);
      EXPECT(BytesOf(cache.rows(), lines[i]) == ValueOf(shape, state.tables[table], keys[i]));
      uses[{table, keys[i]}].push_back(lines[i]);
    }
  }
  if (!trains) return;
  if (random.OneIn(16)) return session.Train([](auto&) { return false; });
  session.Train([&](const cpu::Stepped& stepped) {
    ++state.step;
    for (const auto& [where, lines] : uses) {
      const auto [table, key] = where;
      const Shape& shape = store.ShapeAt(table);
      EXPECT(std::ranges::count(lines, lines[0]) == std::ssize(lines));
      const std::string bytes = Updated(ValueOf(shape, state.tables[table], key), random.Word());
      session.cache(table).rows().Unpack(lines[0], bytes.data());
      const uint32_t line = lines[0];
      const int32_t bounds[] = {0, static_cast<int32_t>(lines.size())};
      stepped(table, {&line, bounds, 1});
      Row& row = state.tables[table][key];
      row.step = state.step;
      row.seen = std::min<int64_t>(row.seen + lines.size(), kMostSeen);
      if (!row.bytes.empty() || row.seen >= shape.admit_after) row.bytes = bytes;
    }
    return true;
  });
  then();
}

void WriteKeys(Store& store, State& state, Random& random, int64_t table,
               const std::vector<uint64_t>& keys, bool with_rows) {
  const Shape& shape = store.ShapeAt(table);
  const Buffer buffer(shape, keys.size());
  std::vector<Entry> entries;
  for (const uint64_t key : keys) {
    const std::string bytes = Updated(std::string(shape.row_bytes(), '\0'), random.Word());
    buffer.rows().Unpack(entries.size(), bytes.data());
    const uint32_t seen = random.Among({0, 1, 1, 2, 9, 1 << 23, kMostSeen, UINT32_MAX});
    entries.push_back({key, 0, static_cast<uint32_t>(random.Below(state.step + 1)), seen});
  }
  Scarce([&] { store.Write(table, entries, with_rows ? &buffer.rows() : nullptr); });
  for (size_t i = 0; i < keys.size(); ++i) {
    state.tables[table][keys[i]] = {with_rows ? BytesOf(buffer.rows(), i) : "", entries[i].step,
                                    std::min(entries[i].seen, kMostSeen)};
  }
}

void ReadKeys(Store& store, const State& state, int64_t table, const std::vector<uint64_t>& keys) {
  const Shape& shape = store.ShapeAt(table);
  const Keyed& rows = state.tables[table];
  const Buffer buffer(shape, keys.size());
  const auto found = std::make_unique<bool[]>(keys.size());
  Scarce([&] { store.Read(table, keys, buffer.rows(), found.get()); });
  for (size_t i = 0; i < keys.size(); ++i) {
    EXPECT(found[i] == (rows.contains(keys[i]) && !rows.at(keys[i]).bytes.empty()));
    EXPECT(BytesOf(buffer.rows(), i) == ValueOf(shape, rows, keys[i]));
  }
}

void EvictKeys(Store& store, State& state, int64_t table, int64_t most_age, int64_t least_seen,
               int64_t most_rows) {
  const int64_t gone = Scarce([&] { return store.Evict(table, most_age, least_seen, most_rows); });
  Keyed& rows = state.tables[table];
  int64_t expected = 0;
  const auto erase_if = [&](const std::function<bool(uint64_t, const Row&)>& goes) {
    std::erase_if(rows, [&](const auto& pair) {
      if (!goes(pair.first, pair.second)) return false;
      expected += !pair.second.bytes.empty();
      return true;
    });
  };
  erase_if([&](uint64_t, const Row& row) {
    return state.step - int64_t{row.step} > most_age || row.seen < least_seen;
  });
  std::vector<std::tuple<uint32_t, uint32_t, uint64_t>> ranks;
  for (const auto& [key, row] : rows) {
    if (!row.bytes.empty()) ranks.emplace_back(row.step, row.seen, key);
  }
  if (std::ssize(ranks) > most_rows) {
    std::ranges::sort(ranks);
    erase_if([&](uint64_t key, const Row& row) {
      if (most_rows == 0) return true;
      const auto& least = ranks.end()[-most_rows];
      return row.bytes.empty() ? row.step < std::get<0>(least)
                               : std::tuple(row.step, row.seen, key) < least;
    });
  }
  EXPECT(gone == expected);
}

}  // namespace tbe::store::test
