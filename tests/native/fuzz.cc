// Spoilt requests must be refused, reported or served, and never touch memory that is not theirs.
#include <algorithm>
#include <filesystem>

#include "tests/native/tests.h"
#include "xla_ffi/store/registry.h"

namespace tbe::test {
namespace {

constexpr int kMutantsOfEach = 12;
constexpr double kMostElements = 1 << 18;

int64_t Odd(Random& random, int64_t near) {
  if (random.OneIn(2)) return static_cast<uint64_t>(near) + random.Among({-2, -1, 1, 2, 16});
  return random.Among({0, 0, 1, 2, 3, 4, 7, -1, -2, kMaxTables, kMaxDim, kMaxDim + 1, kMaxCount,
                       INT32_MAX, INT32_MIN, kSpoilt, int64_t{1} << 32, INT64_MAX, INT64_MIN});
}

// Keeps the bytes that fit. Does nothing if XLA could not make such an array, or it is large.
void Reshape(Array& array, Dtype dtype, const Integers& shape) {
  double size = 1, extent = 1;
  for (const int64_t length : shape) {
    if (length < 0) return;
    size *= length;
    extent *= std::max<int64_t>(length, 1);
  }
  if (size > kMostElements || extent > 0x1p58) return;
  array.dtype = dtype;
  array.shape = shape;
  array.bytes.resize(size * array.element_bytes());
}

void MutateShape(Random& random, Array& array) {
  Integers shape = array.shape;
  if (shape.empty() || random.OneIn(6)) {
    shape.push_back(random.Below(3));
  } else if (random.OneIn(6)) {
    shape = random.OneIn(2) ? Integers{} : Integers{array.size()};
  } else {
    int64_t& length = shape[random.Below(shape.size())];
    length = Odd(random, length);
  }
  Reshape(array, array.dtype, shape);
}

void MutateValue(Random& random, Array& array) {
  if (array.size() == 0) return;
  const int64_t i = random.OneIn(4) ? array.size() - 1 : random.Below(array.size());
  if (array.is_float()) {
    array.Set(i, std::vector<double>{NAN, INFINITY, -3e38, 1e-40, 0}[random.Below(5)]);
  } else {
    array.Set(i, Odd(random, std::clamp(array[i], -1e18, 1e18)));
  }
}

// Changes a number wherever it stands, which often gets past the checks of shapes.
void MutateEverywhere(Random& random, Request& request) {
  const int64_t from = request.spec[random.Below(request.spec.size())], to = Odd(random, from);
  for (int64_t& integer : request.spec) {
    if (integer == from && (from > 3 || random.OneIn(3))) integer = to;
  }
  for (auto* arrays : {&request.operands, &request.results}) {
    for (Array& array : *arrays) {
      Integers shape = array.shape;
      std::ranges::replace(shape, from, to);
      Reshape(array, array.dtype, shape);
    }
  }
}

void Mutate(Random& random, Request& request) {
  auto& arrays = random.OneIn(3) ? request.results : request.operands;
  if (arrays.empty() || request.operands.empty() || request.spec.empty()) return;
  const int64_t which = random.Below(arrays.size());
  int64_t& integer = request.spec[random.Below(request.spec.size())];
  switch (random.Below(16)) {
    case 0:
      return Reshape(arrays[which], static_cast<Dtype>(random.Below(8)), arrays[which].shape);
    case 1:
    case 2:
      return MutateShape(random, arrays[which]);
    case 3:
      if (random.OneIn(3)) return request.spec.resize(random.Below(request.spec.size() + 2));
      if (random.OneIn(2)) return std::swap(arrays[which], arrays[random.Below(arrays.size())]);
      arrays.erase(arrays.begin() + which);
      return;
    case 4:
    case 5:
    case 6:
      integer = Odd(random, integer);
      return;
    case 7:
    case 8:
      return MutateEverywhere(random, request);
    default:
      return MutateValue(random, request.operands[random.Below(request.operands.size())]);
  }
}

// run(request) returns whether a fault was reported.
void Fuzz(Random& random, const std::string& name, const Request& sound,
          const std::function<bool(Request&)>& run) {
  for (int i = 0; i < kMutantsOfEach; ++i) {
    Request request = sound;
    for (int64_t n = random.Among({1, 1, 2, 4}); n > 0; --n) Mutate(random, request);
    try {
      ++(run(request) ? outcomes[name].reported : outcomes[name].served);
    } catch (const std::invalid_argument&) {
      ++outcomes[name].refused;
    } catch (const std::bad_alloc&) {
      ++outcomes[name].refused;
    }
  }
}

bool RunOnArrays(Request& request) {
  Request again = request;
  const Fault fault = request.Run(0x11);
  again.Run(0x22, /*aliased=*/false);
  EXPECT(request.results == again.results, request.target, " left part of a result unwritten");
  const bool spoilt = fault.kind != FaultKind::kNone && fault.kind < FaultKind::kGradient;
  for (const Array& result : request.results) {
    if (spoilt && result.over >= 0 && result.size() > 0)
      EXPECT(result.bytes == request.operands.at(result.over).bytes, "a bad batch wrote a row");
  }
  return fault.kind != FaultKind::kNone;
}

store::Options StoreOptions(Random& random, const Scene& scene, const std::string& path) {
  store::Options options{path, "fuzz", {}, random.Among({0, 4000, 1 << 20}), false};
  for (const TestTable& table : scene.tables) {
    store::Shape& shape = options.shapes.emplace_back();
    shape.dim = table.dim;
    shape.format = static_cast<Format>(static_cast<int>(table.data.dtype) - 2);
    shape.part_bytes[0] = table.dim * table.data.element_bytes();
    for (size_t s = 0; s < table.state.size(); ++s)
      shape.part_bytes[1 + s] = 4 * (table.state[s].shape.size() == 1 ? 1 : table.dim);
    shape.buckets = {4, 0, 0, random.OneIn(5) ? 2u : 3u};
    shape.init_scale = 1;
    shape.admit_after = random.Among({1, 1, 3});
  }
  return options;
}

// Empties the tables and turns the ids into keys, which it returns for each batch.
std::vector<Array> MakeStored(Scene& scene) {
  for (TestTable& table : scene.tables) {
    table.rows = 0;
    table.data = Array(table.data.dtype, {0, table.dim});
    for (Array& state : table.state) {
      state.shape[0] = 0;
      state.bytes.clear();
    }
  }
  std::vector<Array> keys;
  for (TestBatch& batch : scene.batches) {
    Array& own = keys.emplace_back(Dtype::kUint32, Integers{batch.ids.size(), 2});
    Array ids(Dtype::kInt32, batch.ids.shape);
    for (int64_t i = 0; i < ids.size(); ++i) {
      Write(&own.bytes[8 * i], Mix(0, static_cast<int64_t>(batch.ids[i])));
      ids.Set(i, batch.ids[i] < 0 ? batch.ids[i] : i % 3 * 1e9);  // Counts, if it is compacted.
    }
    batch.ids = ids;
  }
  return keys;
}

// As jax_tbe/ssd/_calls.py wraps an op.
Request ForStore(int64_t kind, int64_t number, Request request, std::vector<Array> operands,
                 std::vector<Array> results) {
  const Array token(Dtype::kOther, {0});
  request.target = StoreCall::kTarget;
  request.spec.insert(request.spec.begin(), {kind, number, false});
  operands.push_back(token);
  results.insert(results.end(), {Array(Dtype::kInt32, {256}), token});
  request.operands.insert(request.operands.end(), operands.begin(), operands.end());
  request.results.insert(request.results.end(), results.begin(), results.end());
  return request;
}

bool RunOnStore(Request& request) {
  request.Run();
  return request.results.end()[-2][0] != 0;
}

}  // namespace

void TestBadValues(Random& random, Scene::Size size) {
  Scene scene(random, size);
  TestBatch& batch = scene.batches[0];
  const int64_t bags = batch.offsets.size() - 1, used = batch.offsets[bags];
  const bool id = used > 0 && !batch.skip_bad_ids && random.OneIn(2);
  const int64_t place = random.Below(id ? used : bags + 1);
  Array& spoilt = id ? batch.ids : batch.offsets;
  const bool wide = spoilt.dtype == Dtype::kInt64;
  int64_t past = batch.ids.size() + 1;
  for (const Unit unit : scene.Units(batch)) {
    if (id && unit.begin <= place && place < unit.end) past = scene.tables[unit.table].rows;
  }
  const int64_t value = random.Among(
      {past, -2, INT32_MIN, wide ? int64_t{1} << 32 : INT32_MAX, wide ? INT64_MIN : kSpoilt});
  spoilt.Set(place, value);
  for (Request request : {scene.Lookup(), scene.WeightGrad(), scene.DenseGrad(), scene.Norm(),
                          scene.Compact(), scene.Update()}) {
    const Fault fault = request.Run();
    EXPECT(fault.kind == (id ? FaultKind::kId : FaultKind::kOffset) && fault.place == place &&
               fault.value == value,
           request.target, " missed ", value, " at ", place);
  }
}

void FuzzArrays(Random& random, Scene::Size size) {
  Scene scene(random, size);
  Integers sources;
  const auto format = static_cast<Format>(kFirstQuantized + random.Below(QuantizedCodecs::kSize));
  std::vector<Request> requests = {scene.Lookup(),
                                   scene.WeightGrad(),
                                   scene.DenseGrad(),
                                   scene.Norm(),
                                   scene.Compact(),
                                   scene.Update(),
                                   Quantize(scene.tables[0], format, false),
                                   RandomWrite(random, scene.tables[0]),
                                   RandomMove(random, 2, sources),
                                   RandomMove(random, 9, sources),
                                   RandomMove(random, 40, sources),
                                   RandomReport(random)};
  scene.MakeServing(random);
  requests.insert(requests.end(), {scene.Lookup(), scene.FindRows()});
  for (const Request& request : requests) Fuzz(random, request.target, request, RunOnArrays);
}

void FuzzStore(Random& random, Scene::Size size) {
  Scene scene(random, size);
  std::string path = std::filesystem::temp_directory_path() / "jax_tbe_fuzz_XXXXXX";
  EXPECT(mkdtemp(path.data()));
  const auto store = std::make_shared<store::Store>(StoreOptions(random, scene, path));
  const int64_t number = store::Register(store);
  const std::vector<Array> keys = MakeStored(scene);
  int64_t total = 0;
  for (const Array& own : keys) total += own.shape[0];
  for (int round = 0; round < 2; ++round) {
    Request lookup = ForStore(0, number, scene.Lookup(), {keys[0]}, {Array(Dtype::kUint32, {})});
    lookup.Run();
    const Array version = lookup.results.end()[-3];
    const std::pair<const char*, Request> requests[] = {
        {"store weight_grad", ForStore(1, number, scene.WeightGrad(), {keys[0], version}, {})},
        {"store lookup", lookup},
        {"store update", ForStore(2, number, scene.Update(), keys, {})},
        {"store number", ForStore(3, number, scene.Norm(), keys, {Array(Dtype::kInt32, {total})})},
        {"store step", ForStore(4, number, {}, {}, {Array(Dtype::kInt32, {})})}};
    for (const auto& [name, request] : requests) Fuzz(random, name, request, RunOnStore);
  }
  store->Commit();  // Throws if a bad call has broken the store.
  store->Close();
  std::filesystem::remove_all(path);
}

}  // namespace tbe::test
