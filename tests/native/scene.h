// Random tables and bags, and the requests that jax_tbe/_ops.py and _move.py would make of them.
#pragma once

#include <functional>

#include "tests/native/request.h"

namespace tbe::test {

struct TestTable {
  int64_t rows, dim;
  Array data;
  Format quantized = Format::kFloat32;  // The format of `data`, if it is not a float one.
  // If there is an index, id 2n has row n and odd ids are removed.
  IdMap::Kind index = IdMap::Kind::kNone;
  int optimizer;
  std::vector<Array> state;
};

struct TestBatch {
  Pooling pooling;
  bool skip_bad_ids, weighted, flat;
  Integers tables, sizes;  // Of each feature.
  Array ids, offsets, weights;
  Array values;  // A cotangent, which is also like the output.
  Array winners;
};

// The ids [begin, end) of one table, which make the values from `at` on.
struct Unit {
  int64_t table, begin, end, at;
};

struct Scene {
  // kThreads is shared among threads and has hot rows. kStreaming outgrows the cache.
  enum class Size { kSmall, kThreads, kStreaming };
  Scene(Random& random, Size size);

  // Quantizes and prunes some tables, after which only lookups take the scene.
  void MakeServing(Random& random);
  std::vector<Unit> Units(const TestBatch& batch) const;

  // These three read only the first batch.
  Request Lookup() const;
  Request WeightGrad() const;
  Request FindRows() const;  // In the first table.
  Request DenseGrad() const;
  Request Norm() const;
  Request Compact() const;
  Request Update() const;

  std::vector<TestTable> tables;
  std::vector<TestBatch> batches;
  Array settings;  // A row for each table.
  int64_t steps_taken;
  bool stochastic_rounding;
};

Request RandomWrite(Random& random, const TestTable& table);
Request Quantize(const TestTable& table, Format format, bool half_scales);

// Sets `sources` to the input row of each output row, or -1 for the fill.
Request RandomMove(Random& random, int64_t most_length, Integers& sources);

Request RandomReport(Random& random);

}  // namespace tbe::test
