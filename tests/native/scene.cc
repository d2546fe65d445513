#include "tests/native/scene.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace tbe::test {
namespace {

Dtype AnyFloat(Random& random) { return static_cast<Dtype>(2 + random.Below(3)); }
Dtype AnyIndex(Random& random) { return random.OneIn(3) ? Dtype::kInt64 : Dtype::kInt32; }

Request Begin(const char* target) {
  return {target, {}, {}, {Array(Dtype::kInt32, {sizeof(Fault) / 4})}};
}

Integers OffsetsOf(const Integers& lengths) {
  Integers offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

TestTable RandomTable(Random& random, int64_t rows, int64_t dim) {
  TestTable table{};
  table.rows = rows;
  table.dim = dim;
  table.data = Array::Uniform(random, AnyFloat(random), {rows, dim}, -1, 1);
  table.optimizer = random.Below(Optimizers::kSize + 1) - 1;
  if (table.optimizer == Training::kFrozen) return table;
  const Slot* slots =
      Visit(Optimizers{}, table.optimizer, [](auto o) { return +decltype(o)::kSlots; });
  for (int s = 0; s < kMaxSlots && slots[s].name; ++s) {
    const Integers shape = slots[s].per_row ? Integers{rows} : Integers{rows, dim};
    table.state.push_back(Array::Uniform(random, Dtype::kFloat32, shape, 0.5, 1.5));
  }
  return table;
}

TestBatch RandomBatch(Random& random, const std::vector<TestTable>& tables, Scene::Size size,
                      Dtype dtype) {
  const bool small = size == Scene::Size::kSmall;
  TestBatch batch{};
  batch.pooling = static_cast<Pooling>(random.Below(4));
  batch.skip_bad_ids = random.OneIn(4);
  batch.weighted = batch.pooling != Pooling::kMax && random.OneIn(2);
  batch.flat = random.OneIn(3);
  const bool pooled = batch.pooling != Pooling::kNone, padded = random.OneIn(3);
  const int64_t longest = size == Scene::Size::kStreaming ? 1 : random.Among({1, 3, 12});
  const bool singles = longest == 1 && !random.OneIn(3);
  const int64_t bags = small ? random.Among({0, 1, 2, 5, 19}) : 4500;
  Integers ids, lengths;
  int64_t width = 0, flat_size = 0;
  for (int64_t f = small ? 1 + random.Below(3) : 2; f > 0; --f) {
    const int64_t t =
        pooled || batch.tables.empty() ? random.Below(tables.size()) : batch.tables[0];
    batch.tables.push_back(t);
    batch.sizes.push_back(batch.flat && small ? random.Below(bags + 1) : bags);
    width += tables[t].dim;
    flat_size += tables[t].dim * batch.sizes.back();
    for (int64_t bag = 0; bag < batch.sizes.back(); ++bag) {
      lengths.push_back(singles ? 1 : random.Below(longest + 1));
      for (int64_t i = 0; i < lengths.back(); ++i) {
        const int64_t rows = tables[t].rows, none = batch.skip_bad_ids ? rows : kPaddingId;
        ids.push_back(rows == 0 || (padded && random.OneIn(4)) ? none
                      : random.OneIn(4)                        ? rows - 1
                                                               : random.Below(rows));
      }
    }
  }
  ids.resize(ids.size() + random.Among({0, 0, 3}), INT32_MAX);  // Past the last bag, so not read.
  batch.ids = Array::Of(AnyIndex(random), ids);
  batch.offsets = Array::Of(AnyIndex(random), OffsetsOf(lengths));
  batch.weights = Array::Uniform(random, Dtype::kFloat32, batch.ids.shape, -1, 1);
  const Integers shape = !pooled      ? Integers{std::ssize(ids), tables[batch.tables[0]].dim}
                         : batch.flat ? Integers{flat_size}
                                      : Integers{bags, width};
  batch.values = Array::Uniform(random, dtype, shape, -1, 1);
  batch.winners = Array::Uniform(random, Dtype::kInt32, {batch.values.size()}, 0, longest);
  return batch;
}

enum class Side { kBags, kTerms };

Request Begin(const char* target, std::span<const TestTable> tables,
              std::span<const TestBatch> batches, Side side) {
  Request request = Begin(target);
  request.Add({false, std::ssize(tables)});
  for (const TestTable& table : tables) request.Add({table.rows, table.dim});
  request.Add({std::ssize(batches)});
  for (const TestBatch& batch : batches) {
    request.Add({static_cast<int>(batch.pooling), batch.skip_bad_ids, batch.weighted,
                 std::ssize(batch.tables)});
    for (size_t f = 0; f < batch.tables.size(); ++f) request.Add({batch.tables[f], batch.sizes[f]});
    request.operands.push_back(batch.ids);
    request.operands.push_back(batch.offsets);
    if (batch.weighted) request.operands.push_back(batch.weights);
    if (side == Side::kBags) continue;
    request.operands.push_back(batch.values);
    if (batch.pooling == Pooling::kMax) request.operands.push_back(batch.winners);
    request.operands.push_back(request.results[0]);
  }
  return request;
}

void AddIndex(Request& request, const TestTable& table) {
  using enum IdMap::Kind;
  const bool bounded = table.index == kArray || table.index == kHash;
  request.Add({static_cast<int>(table.index), bounded ? 2 * table.rows : 0});
  if (table.index == kNone) return;
  const int64_t slots = std::bit_ceil<uint64_t>(table.rows);  // It may be full.
  Array index(Dtype::kInt32, table.index == kArray ? Integers{2 * table.rows} : Integers{slots, 3});
  std::ranges::fill(index.bytes, -1);
  for (int64_t row = 0; row < table.rows; ++row) {
    if (table.index == kArray) {
      index.Set(2 * row, row);
      continue;
    }
    int64_t slot = Mix(0, 2 * row) % slots;
    while (index[3 * slot + 2] != -1) slot = (slot + 1) % slots;
    index.Set(3 * slot, 2 * row);
    index.Set(3 * slot + 1, int64_t{0});
    index.Set(3 * slot + 2, row);
  }
  request.operands.push_back(index);
}

}  // namespace

Scene::Scene(Random& random, Size size)
    : steps_taken(random.Among({0, 1, 50})), stochastic_rounding(random.OneIn(2)) {
  const bool small = size == Size::kSmall;
  for (int64_t t = 1 + random.Below(3); t > 0; --t) {
    const int64_t dim = size == Size::kStreaming ? 1024
                        : small ? 1 + random.Below(random.Among({4, 20, 70, 70, 280, 600}))
                                : random.Among({7, 32});
    const int64_t rows = size == Size::kThreads ? 3000 : random.Among({0, 1, 2, 7, 7, 33});
    tables.push_back(RandomTable(random, size == Size::kStreaming ? 9 : rows, dim));
  }
  const Dtype dtype = AnyFloat(random);
  for (int64_t b = small ? 1 + random.Below(2) : 1; b > 0; --b)
    batches.push_back(RandomBatch(random, tables, size, dtype));
  // Every optimizer takes any values in this range. Zeros turn some options off.
  settings = Array::Uniform(random, Dtype::kFloat32, {std::ssize(tables), kMaxSettings}, 0.1, 0.9);
  for (int64_t i = 0; i < settings.size(); ++i) {
    if (i % 2 == 0 && i % kMaxSettings > 0 && random.OneIn(3)) settings.Set(i, 0.0);
  }
}

void Scene::MakeServing(Random& random) {
  for (TestTable& table : tables) {
    if (random.OneIn(3)) table.index = static_cast<IdMap::Kind>(1 + random.Below(3));
    if (random.OneIn(4)) continue;
    table.quantized = static_cast<Format>(kFirstQuantized + random.Below(QuantizedCodecs::kSize));
    Request request = Quantize(table, table.quantized, random.OneIn(2));
    EXPECT(request.Run().kind == FaultKind::kNone);
    table.data = request.results[1];
  }
}

std::vector<Unit> Scene::Units(const TestBatch& batch) const {
  std::vector<Unit> units;
  int64_t bag = 0, corner = 0;
  for (size_t f = 0; f < batch.tables.size(); ++f) {
    const int64_t t = batch.tables[f], dim = tables[t].dim;
    for (int64_t b = 0; b < batch.sizes[f]; ++b, ++bag) {
      const int64_t begin = batch.offsets[bag], end = batch.offsets[bag + 1];
      if (batch.pooling == Pooling::kNone) {
        for (int64_t i = begin; i < end; ++i) units.push_back({t, i, i + 1, i * dim});
      } else {
        units.push_back({t, begin, end, corner + b * (batch.flat ? dim : batch.values.shape[1])});
      }
    }
    corner += batch.flat ? batch.sizes[f] * dim : dim;
  }
  return units;
}

Request Scene::Lookup() const {
  Request request = Begin(LookupCall::kTarget, tables, {&batches[0], 1}, Side::kBags);
  bool winners = batches[0].pooling == Pooling::kMax;
  for (const TestTable& table : tables) {
    request.Add({static_cast<int>(table.quantized)});
    request.operands.push_back(table.data);
    AddIndex(request, table);
    winners &= !IsQuantized(table.quantized);
  }
  request.Add({winners});
  request.results.push_back(batches[0].values);
  if (winners) request.results.push_back(batches[0].winners);
  return request;
}

Request Scene::WeightGrad() const {
  TestBatch batch = batches[0];
  if (batch.pooling == Pooling::kMax) batch.pooling = Pooling::kSum;
  Request request = Begin(WeightGradCall::kTarget, tables, {&batch, 1}, Side::kTerms);
  for (const TestTable& table : tables) request.operands.push_back(table.data);
  request.results.push_back(batch.weights);
  return request;
}

Request Scene::FindRows() const {
  TestBatch batch = batches[0];
  std::ranges::fill(batch.tables, 0);
  Request request = Begin(FindRowsCall::kTarget, {&tables[0], 1}, {&batch, 1}, Side::kBags);
  AddIndex(request, tables[0]);
  request.results.emplace_back(Dtype::kInt32, batch.ids.shape);
  return request;
}

Request Scene::DenseGrad() const {
  Request request = Begin(DenseGradCall::kTarget, tables, batches, Side::kTerms);
  for (const TestTable& table : tables) {
    request.Add({table.optimizer != Training::kFrozen});
    if (request.spec.back()) request.results.push_back(table.data);
  }
  return request;
}

Request Scene::Norm() const {
  Request request = Begin(NormCall::kTarget, tables, batches, Side::kTerms);
  request.results.emplace_back(Dtype::kFloat32, Integers{});
  return request;
}

Request Scene::Compact() const {
  Request request = Begin(CompactCall::kTarget, tables, batches, Side::kTerms);
  int64_t ids = 0, values = 0;
  for (const TestTable& table : tables) {
    request.Add({std::max<int64_t>(table.rows, 1)});
    ids += request.spec.back();
    values += request.spec.back() * table.dim;
  }
  request.results.emplace_back(Dtype::kInt32, Integers{ids});
  request.results.emplace_back(Dtype::kFloat32, Integers{values});
  return request;
}

Request Scene::Update() const {
  Request request = Begin(UpdateCall::kTarget, tables, batches, Side::kTerms);
  request.Add({std::ssize(tables)});
  request.operands.push_back(settings);
  request.operands.emplace_back(Dtype::kInt32, Integers{}).Set(0, steps_taken);
  request.results.emplace_back(Dtype::kInt32, Integers{});
  const auto in_place = [&](const Array& array) {
    request.results.emplace_back(array).over = request.operands.size();
    request.operands.push_back(array);
  };
  for (int64_t t = 0; t < std::ssize(tables); ++t) {
    request.Add({tables[t].optimizer});
    if (tables[t].optimizer == Training::kFrozen) continue;
    request.Add({t, 7, stochastic_rounding});
    in_place(tables[t].data);
    std::ranges::for_each(tables[t].state, in_place);
  }
  return request;
}

Request Quantize(const TestTable& table, Format format, bool half_scales) {
  Request request = Begin(QuantizeCall::kTarget);
  request.Add({false, table.rows, table.dim, static_cast<int>(format), half_scales});
  request.operands = {table.data, Array(Dtype::kInt32, {})};
  const int bytes = VisitQuantized(format, [&]<class C>(C) { return RowBytes<C>(table.dim); });
  request.results.emplace_back(Dtype::kUint8, Integers{table.rows, bytes});
  return request;
}

Request RandomWrite(Random& random, const TestTable& table) {
  Request request = Begin(WriteRowsCall::kTarget);
  const int64_t count = random.Below(200);
  request.Add({false, table.rows, count, table.dim});
  request.operands = {table.data,
                      Array::Uniform(random, Dtype::kInt32, {count}, -2, table.rows + 2),
                      Array::Uniform(random, table.data.dtype, {count, table.dim}, -1, 1)};
  request.results.emplace_back(table.data).over = 0;
  return request;
}

Request RandomReport(Random& random) {
  Request request = Begin(ReportCall::kTarget);
  request.Add({false});
  constexpr int64_t kWords = sizeof(Fault) / sizeof(int32_t);
  request.operands.push_back(Array::Uniform(random, Dtype::kInt32, {kWords}, 0, 9));
  return request;
}

Request RandomMove(Random& random, int64_t most_length, Integers& sources) {
  const bool ads = random.OneIn(2), jagged = random.OneIn(2), broadcast = random.OneIn(2);
  Integers counts(random.Below(7));
  for (int64_t& count : counts) count = random.Below(most_length + 1);
  const Integers marks = OffsetsOf(counts);
  const int64_t requests = counts.size(), most = marks.back() + random.Among({0, 0, 2});
  Request request = Begin(MoveCall::kTarget);
  request.Add({false, marks.back(), most, kMaxCount, ads});
  request.operands.push_back(Array::Of(AnyIndex(random), marks));
  Integers from;  // The input unit of each output unit.
  int64_t units = 1 + random.Below(2 * most_length);
  if (ads) {
    const int64_t features = random.Below(7), slots = most + random.Below(3);
    request.Add({features, slots, broadcast});
    units = features * (broadcast ? requests : most);
    for (int64_t f = 0; f < features; ++f) {
      for (int64_t r = 0; r < requests; ++r) {
        for (int64_t ad = 0; ad < counts[r]; ++ad)
          from.push_back(broadcast ? r * features + f : marks[r] * features + f * counts[r] + ad);
      }
      from.resize((f + 1) * slots, -1);
    }
  } else {
    Integers segments;
    for (int64_t s = 1 + random.Below(30); s > 0; --s) {
      const int64_t source = random.Below(units), count = random.Below(units - source + 1);
      const int64_t span = jagged && count > 1 ? count : random.Below(2 * most_length);
      segments.insert(segments.end(), {source, count, std::ssize(from)});
      for (int64_t i = 0; i < span; ++i) from.push_back(count ? source + i % count : -1);
    }
    segments.insert(segments.end(), {0, 0, std::ssize(from)});
    Array& array = request.operands.emplace_back(Array::Of(Dtype::kInt32, segments));
    array.shape = {array.size() / 3, 3};
  }
  request.Add({jagged});
  Integers lengths(units, 1), out_lengths;
  for (int64_t& length : lengths) length = jagged ? random.Below(4) : 1;
  const Integers offsets = OffsetsOf(lengths);
  sources.clear();
  for (const int64_t unit : from) {
    out_lengths.push_back(unit < 0 ? !jagged : lengths[unit]);
    for (int64_t i = 0; i < out_lengths.back(); ++i)
      sources.push_back(unit < 0 ? -1 : offsets[unit] + i);
  }
  if (jagged || !ads) sources.resize(sources.size() + random.Below(3), -1);
  const auto dtype = static_cast<Dtype>(random.Below(6));
  const int64_t width = random.Among({0, 1, 1, 1, 2, 3, 16, 33});
  request.operands.push_back(Array::Uniform(random, dtype, {offsets.back(), width}, 0, 100));
  request.operands.push_back(Array::Of(dtype, Integers{101, 102}));
  request.results.emplace_back(dtype, Integers{std::ssize(sources), width});
  if (jagged) {
    const Dtype index = AnyIndex(random);
    request.operands.push_back(Array::Of(index, offsets));
    request.operands.push_back(Array::Of(index, OffsetsOf(out_lengths)));
  }
  return request;
}

}  // namespace tbe::test
