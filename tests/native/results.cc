// The kernels against plain loops in double precision. The formulas are those of docs/.
#include <algorithm>
#include <numeric>

#include "tests/native/tests.h"

namespace tbe::test {
namespace {

using Doubles = std::vector<double>;

// Within `slack` of (1 + its size), and `roundings` half-steps of the array's own dtype.
void ExpectNear(const char* what, const Array& found, int64_t i, double expected, double slack,
                int roundings = 1) {
  const double half_step = found.dtype == Dtype::kBFloat16  ? 0x1p-8
                           : found.dtype == Dtype::kFloat16 ? 0x1p-11
                                                            : 0;
  const double size = std::abs(expected);
  EXPECT(std::abs(found[i] - expected) <= slack * (1 + size) + roundings * half_step * size, what,
         "[", i, "] is ", found[i], ", not ", expected);
}

Request Succeed(Request request) {
  const Fault fault = request.Run();
  EXPECT(fault.kind == FaultKind::kNone, request.target, " at ", fault.place);
  return request;
}

int CodeBits(Format format) {
  return format == Format::kInt4 ? 4 : format == Format::kInt2 ? 2 : 8;
}

double Element(const TestTable& table, int64_t row, int64_t column) {
  if (!IsQuantized(table.quantized)) return table.data[row * table.dim + column];
  const int bits = CodeBits(table.quantized);
  const char* const codes = &table.data.bytes[row * table.data.shape[1]];
  const char* const header = codes + (table.dim * bits + 31) / 32 * 4;
  const int code = (Read<uint8_t>(codes + column * bits / 8) >> column * bits % 8) % (1 << bits);
  if (table.quantized == Format::kFloat8) return SmallFloat(code, 4, 3) * Read<float>(header);
  if (bits == 8) return code * double{Read<float>(header)} + Read<float>(header + 4);
  return code * SmallFloat(Read<uint16_t>(header), 5, 10) +
         SmallFloat(Read<uint16_t>(header + 2), 5, 10);
}

// An id that reads a row, and what that row is multiplied by.
struct Term {
  int64_t position, row;
  double scale, weight;
};

std::vector<Term> TermsOf(const TestTable& table, const TestBatch& batch, Unit unit) {
  const int64_t spread = table.index == IdMap::Kind::kNone ? 1 : 2;
  std::vector<Term> terms;
  int64_t count = 0;
  for (int64_t i = unit.begin; i < unit.end; ++i) {
    const int64_t id = batch.ids[i];
    const bool known = 0 <= id && id < spread * table.rows;
    count += known || table.index == IdMap::Kind::kKeys;
    if (known && id % spread == 0)
      terms.push_back({i, id / spread, 1, batch.weighted ? batch.weights[i] : 1});
  }
  for (Term& term : terms) term.scale = batch.pooling == Pooling::kMean ? 1.0 / count : 1;
  return terms;
}

// Each row's summed gradient, for the rows that were read.
struct RowGradient {
  Doubles values;
  double slack = 1e-5;  // Grows with the terms of the sum.
};
using Gradient = std::map<int64_t, RowGradient>;

std::vector<Gradient> GradientsOf(const Scene& scene) {
  std::vector<Gradient> gradients(scene.tables.size());
  for (const TestBatch& batch : scene.batches) {
    for (const Unit unit : scene.Units(batch)) {
      const TestTable& table = scene.tables[unit.table];
      for (const Term term : TermsOf(table, batch, unit)) {
        RowGradient& row = gradients[unit.table][term.row];
        row.values.resize(table.dim);
        row.slack += 1e-7;
        for (int64_t c = 0; c < table.dim; ++c) {
          if (batch.pooling != Pooling::kMax ||
              batch.winners[unit.at + c] == term.position - unit.begin)
            row.values[c] += term.scale * term.weight * batch.values[unit.at + c];
        }
      }
    }
  }
  return gradients;
}

double Norm(const Doubles& x) {
  return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0));
}

// One step of one row. `p` is the optimizer's settings, and `m` and `v` its two slots.
void Step(const std::string& name, const Doubles& p, int64_t step, Doubles g, Doubles& w,
          Doubles& m, Doubles& v) {
  const size_t dim = w.size();
  const double rate = p[0], w_norm = Norm(w), g_norm = Norm(g);
  if (name == "sgd") {
    for (size_t c = 0; c < dim; ++c) w[c] -= rate * g[c];
  } else if (name == "adagrad") {
    for (size_t c = 0; c < dim; ++c) w[c] -= rate * g[c] / (std::sqrt(m[c] += g[c] * g[c]) + p[1]);
  } else if (name == "rowwise_adagrad") {
    for (size_t c = 0; c < dim; ++c) g[c] += p[2] * w[c];
    m[0] += Norm(g) * Norm(g) / dim;
    for (size_t c = 0; c < dim; ++c) w[c] -= rate * (g[c] / (std::sqrt(m[0]) + p[1]) + p[3] * w[c]);
    const double shrink = p[4] > 0 ? std::min(1.0, p[4] / Norm(w)) : 1;
    for (double& x : w) x *= shrink;
  } else if (name.ends_with("adam") || name.ends_with("lamb")) {
    const bool rowwise = name.starts_with("partial");
    if (rowwise) v[0] = p[2] * v[0] + (1 - p[2]) * g_norm * g_norm / dim;
    Doubles u(dim);
    for (size_t c = 0; c < dim; ++c) {
      m[c] = p[1] * m[c] + (1 - p[1]) * g[c];
      if (!rowwise) v[c] = p[2] * v[c] + (1 - p[2]) * g[c] * g[c];
      const double below = std::sqrt(v[rowwise ? 0 : c] / (1 - std::pow(p[2], step))) + p[3];
      u[c] = m[c] / (1 - std::pow(p[1], step)) / below + p[4] * w[c];
    }
    const double trust = name.ends_with("lamb") && w_norm > 0 ? w_norm / Norm(u) : 1;
    for (size_t c = 0; c < dim; ++c) w[c] -= rate * trust * u[c];
  } else if (name == "lars") {
    const double trust = w_norm > 0 ? p[2] * w_norm / (g_norm + p[1] * w_norm) : 1;
    for (size_t c = 0; c < dim; ++c)
      w[c] -= m[c] = p[3] * m[c] + rate * trust * (g[c] + p[1] * w[c]);
  } else {
    EXPECT(name == "ftrl", "no formula for ", name);
    for (size_t c = 0; c < dim; ++c) {
      const double before = std::sqrt(m[c]), after = std::sqrt(m[c] += g[c] * g[c]);
      v[c] += rate * g[c] - (after - before) * w[c];
      w[c] = (std::clamp(v[c], -rate * p[1], rate * p[1]) - v[c]) / (after + p[3] + rate * p[2]);
    }
  }
}

Doubles RowOf(const Array& array, int64_t row) {
  Doubles values(array.size() / array.shape[0]);
  for (size_t c = 0; c < values.size(); ++c) values[c] = array[row * values.size() + c];
  return values;
}

void CheckUpdate(const Scene& scene, const std::vector<Gradient>& gradients) {
  const Request update = Succeed(scene.Update());
  EXPECT(update.results[1][0] == scene.steps_taken + 1);
  size_t next = 2;
  for (size_t t = 0; t < scene.tables.size(); ++t) {
    const TestTable& table = scene.tables[t];
    if (table.optimizer == Training::kFrozen) continue;
    const char* name = Visit(Optimizers{}, table.optimizer, [](auto o) { return o.kName; });
    for (int64_t row = 0; row < table.rows; ++row) {
      Doubles parts[1 + kMaxSlots] = {RowOf(table.data, row)};
      for (size_t s = 0; s < table.state.size(); ++s) parts[1 + s] = RowOf(table.state[s], row);
      const auto found = gradients[t].find(row);
      const bool read = found != gradients[t].end();
      if (read) {
        Step(name, RowOf(scene.settings, t), scene.steps_taken + 1, found->second.values, parts[0],
             parts[1], parts[2]);
      }
      for (size_t p = 0; p <= table.state.size(); ++p) {
        for (size_t c = 0; c < parts[p].size(); ++c) {
          ExpectNear(name, update.results[next + p], row * parts[p].size() + c, parts[p][c],
                     read ? 4 * found->second.slack : 0, read ? 1 + scene.stochastic_rounding : 0);
        }
      }
    }
    next += 1 + table.state.size();
  }
}

void CheckSums(const Scene& scene, const std::vector<Gradient>& gradients) {
  const Request dense = Succeed(scene.DenseGrad()), compact = Succeed(scene.Compact());
  double squares = 0;
  int64_t next = 1, id_at = 0, value_at = 0;
  for (size_t t = 0; t < scene.tables.size(); ++t) {
    const int64_t rows = scene.tables[t].rows, dim = scene.tables[t].dim;
    const RowGradient zeros{Doubles(dim), 0};
    auto listed = gradients[t].begin();
    for (int64_t i = 0; i < std::max<int64_t>(rows, 1); ++i) {
      const auto [id, row] =
          listed != gradients[t].end() ? *listed++ : Gradient::value_type(-1, zeros);
      EXPECT(compact.results[1][id_at++] == id);
      for (const double x : row.values)
        ExpectNear("compact", compact.results[2], value_at++, x, row.slack);
      squares += Norm(row.values) * Norm(row.values);
    }
    if (scene.tables[t].optimizer == Training::kFrozen) continue;
    for (int64_t i = 0; i < rows; ++i) {
      const RowGradient& row = gradients[t].contains(i) ? gradients[t].at(i) : zeros;
      for (int64_t c = 0; c < dim; ++c)
        ExpectNear("dense", dense.results[next], i * dim + c, row.values[c], row.slack);
    }
    ++next;
  }
  ExpectNear("norm", Succeed(scene.Norm()).results[1], 0, std::sqrt(squares), 1e-5);
}

void CheckWeightGrad(const Scene& scene) {
  const TestBatch& batch = scene.batches[0];
  Doubles expected(batch.ids.size());
  for (const Unit unit : scene.Units(batch)) {
    const TestTable& table = scene.tables[unit.table];
    for (const Term term : TermsOf(table, batch, unit)) {
      for (int64_t c = 0; c < table.dim; ++c)
        expected[term.position] +=
            term.scale * Element(table, term.row, c) * batch.values[unit.at + c];
    }
  }
  const Request request = Succeed(scene.WeightGrad());
  for (size_t i = 0; i < expected.size(); ++i)
    ExpectNear("weight gradient", request.results[1], i, expected[i], 2e-5);
}

}  // namespace

void TestLookup(Random& random, Scene::Size size) {
  Scene scene(random, size);
  if (!random.OneIn(3)) scene.MakeServing(random);
  const TestBatch& batch = scene.batches[0];
  const Request request = Succeed(scene.Lookup());
  Doubles expected(batch.values.size());
  for (const Unit unit : scene.Units(batch)) {
    const TestTable& table = scene.tables[unit.table];
    const std::vector<Term> terms = TermsOf(table, batch, unit);
    for (int64_t c = 0; c < table.dim; ++c) {
      double& out = expected[unit.at + c];
      int64_t winner = -1;
      for (const Term& term : terms) {
        const double x = Element(table, term.row, c);
        if (batch.pooling != Pooling::kMax) {
          out += term.scale * term.weight * x;
        } else if (winner < 0 || x > out) {
          out = x;
          winner = term.position - unit.begin;
        }
      }
      if (request.results.size() > 2) EXPECT(request.results[2][unit.at + c] == winner);
    }
  }
  for (size_t i = 0; i < expected.size(); ++i)
    ExpectNear("output", request.results[1], i, expected[i], 1e-5);
}

void TestGradients(Random& random, Scene::Size size) {
  const Scene scene(random, size);
  const std::vector<Gradient> gradients = GradientsOf(scene);
  CheckSums(scene, gradients);
  CheckUpdate(scene, gradients);
  CheckWeightGrad(scene);
}

void TestQuantize(Random& random, Scene::Size size) {
  const TestTable table = Scene(random, size).tables[0];
  for (const Format format : {Format::kInt8, Format::kInt4, Format::kInt2, Format::kFloat8}) {
    const bool half_scales = random.OneIn(2);
    const int bits = CodeBits(format);
    TestTable small = table;
    small.quantized = format;
    small.data = Succeed(Quantize(table, format, half_scales)).results[1];
    for (int64_t r = 0; r < table.rows; ++r) {
      const Doubles row = RowOf(table.data, r);
      const auto [low, high] = std::ranges::minmax(row);
      for (int64_t c = 0; c < table.dim; ++c) {
        const double allowed =
            format == Format::kFloat8
                ? std::max(std::abs(row[c]) / 16, std::max(-low, high) / 448 / 1024)
                : (high - low) / ((1 << bits) - 1) / 2 + (bits < 8 || half_scales ? 0x1p-9 : 0);
        EXPECT(std::abs(Element(small, r, c) - row[c]) <= allowed + 1e-6, "format ",
               static_cast<int>(format), ", row ", r, ", column ", c);
      }
      for (int64_t bit = table.dim * bits; bit % 32 != 0; ++bit)
        EXPECT((small.data.bytes[r * small.data.shape[1] + bit / 8] >> bit % 8 & 1) == 0);
    }
  }
}

void TestMove(Random& random, Scene::Size size) {
  Integers sources;
  const int64_t most_length = size == Scene::Size::kSmall ? random.Among({2, 9, 40}) : 2000;
  const Request request = Succeed(RandomMove(random, most_length, sources));
  const Array &out = request.results[1], &in = request.operands[request.spec[4] ? 1 : 2];
  const int64_t width = out.shape[1];
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t source = sources[i / width];
    EXPECT(out[i] == (source < 0 ? 101 : in[source * width + i % width]), "element ", i);
  }
}

}  // namespace tbe::test
