#include "xla_ffi/common/calls.h"

#include <algorithm>
#include <bit>

namespace tbe {
namespace {

Format FormatOf(const Buffer& buffer) {
  if (buffer.dtype == Dtype::kBFloat16) return Format::kBFloat16;
  if (buffer.dtype == Dtype::kFloat16) return Format::kFloat16;
  Require(buffer.dtype == Dtype::kFloat32, buffer.name, ": expected float32, bfloat16 or float16");
  return Format::kFloat32;
}

Indices IndicesOf(const Buffer& buffer, int64_t length) {
  if (buffer.dtype == Dtype::kUint32) return {buffer.ExpectKeys(length), true};
  const bool wide = buffer.dtype == Dtype::kInt64;
  return {buffer.Expect(wide ? Dtype::kInt64 : Dtype::kInt32, {length}), wide};
}

void Attach(Table& table, const Buffer& buffer) {
  table.format = FormatOf(buffer);
  table.data = static_cast<char*>(buffer.Expect(buffer.dtype, {table.rows, table.dim}));
  table.row_bytes = int64_t{table.dim} * ElementBytes(table.format);
}

void ReadShape(Frame& frame, Table& table) {
  table.rows = frame.Integer("rows", 0, kMaxCount);
  table.dim = static_cast<int32_t>(frame.Integer("dim", 1, kMaxDim));
}

Format ReadFormat(Frame& frame, int lowest) {
  return static_cast<Format>(
      frame.Integer("format", lowest, kFirstQuantized + QuantizedCodecs::kSize - 1));
}

void AttachQuantized(Table& table, Format format, const Buffer& buffer) {
  table.format = format;
  table.row_bytes =
      VisitQuantized(format, [&]<class Codec>(Codec) { return RowBytes<Codec>(table.dim); });
  table.data = static_cast<char*>(buffer.Expect(Dtype::kUint8, {table.rows, table.row_bytes}));
  Require(reinterpret_cast<uintptr_t>(table.data) % 4 == 0, buffer.name,
          ": expected an address that is a multiple of 4");
}

IdMap ReadMap(Frame& frame) {
  IdMap map{};
  map.kind = static_cast<IdMap::Kind>(frame.Integer("index", 0, 3));
  map.ids = frame.Integer("num_ids", 0, map.kind == IdMap::Kind::kNone ? 0 : INT64_MAX);
  if (map.kind == IdMap::Kind::kArray) {
    map.words = static_cast<int32_t*>(frame.Operand("index").Expect(Dtype::kInt32, {map.ids}));
  } else if (map.kind != IdMap::Kind::kNone) {
    const Buffer index = frame.Operand("index");
    const int64_t slots = index.size() / 3;
    Require(std::has_single_bit(static_cast<uint64_t>(slots)) && slots <= int64_t{1} << 31,
            "index: expected a power of 2 up to 2^31 slots, got ", slots);
    map.words = static_cast<int32_t*>(index.Expect(Dtype::kInt32, {slots, 3}));
    map.slot_mask = static_cast<uint32_t>(slots - 1);
  }
  return map;
}

// Unpooled values are [ids, dim]. Pooled ones are [batch, sum of dims] or, if flat, one
// feature's [batch, dim] block after another.
void PlaceValues(Batch& batch, const Buffer& values, std::span<Feature> features,
                 const std::vector<Table>& tables) {
  batch.format = FormatOf(values);
  batch.values = static_cast<char*>(values.data);
  batch.value_count = values.size();
  const bool flat = values.shape.size() == 1;
  int64_t width = 0;
  for (const Feature& feature : features) width += tables[feature.table].dim;
  int64_t next = 0;
  for (Feature& feature : features) {
    const int64_t dim = tables[feature.table].dim;
    if (!batch.pooled()) {
      values.Expect(values.dtype, {batch.capacity, dim});
      feature.stride = dim;
      continue;
    }
    if (!flat) values.Expect(values.dtype, {feature.bags, width});
    feature.stride = flat ? dim : width;
    feature.origin = next - feature.first_bag * feature.stride;
    next += flat ? feature.bags * dim : dim;
  }
  if (batch.pooled() && flat) values.Expect(values.dtype, {next});
}

int32_t* WinnersOf(const Buffer& winners, const Batch& batch) {
  return static_cast<int32_t*>(winners.Expect(Dtype::kInt32, {batch.value_count}));
}

}  // namespace

Call::Call(Frame& frame) {
  status = frame.Result("status").Expect(Dtype::kInt32, {sizeof(Fault) / sizeof(int32_t)});
  record = frame.Flag("record");
}

Call::Call(Frame& frame, Values values) : Call(frame) {
  tables.resize(frame.Integer("tables", 1, kMaxTables));
  for (Table& table : tables) ReadShape(frame, table);
  batches.resize(frame.Integer("batches", 1, values == Values::kCotangent ? kMaxTables : 1));
  int64_t all_ids = 0, all_bags = 0;
  for (size_t b = 0; b < batches.size(); ++b) {
    Batch& batch = batches[b];
    batch.pooling = static_cast<Pooling>(frame.Integer("pooling", 0, 3));
    batch.skip_bad_ids = frame.Flag("skip_bad_ids");
    const bool weighted = frame.Integer("weighted", 0, batch.pooling != Pooling::kMax);
    batch.first_feature = static_cast<int32_t>(features.size());
    batch.features = static_cast<int32_t>(frame.Integer("features", 1, kMaxTables));
    for (int f = 0; f < batch.features; ++f) {
      Feature& feature = features.emplace_back();
      feature.batch = static_cast<int32_t>(b);
      feature.table = static_cast<int32_t>(frame.Integer("feature's table", 0, tables.size() - 1));
      feature.first_bag = batch.bags;
      feature.bags = frame.Integer("batch_size", 0, kMaxCount - all_bags);
      batch.bags += feature.bags;
      all_bags += feature.bags;
    }
    const Buffer ids = frame.Operand("ids");
    batch.capacity = ids.shape.empty() ? 0 : ids.shape[0];
    all_ids += batch.capacity;
    Require(all_ids <= kMaxCount, "ids: expected at most ", kMaxCount, ", got ", all_ids);
    batch.ids = IndicesOf(ids, batch.capacity);
    batch.offsets = IndicesOf(frame.Operand("offsets"), batch.bags + 1);
    if (weighted) {
      batch.weights =
          static_cast<float*>(frame.Operand("weights").Expect(Dtype::kFloat32, {batch.capacity}));
    }
    if (values == Values::kNone) continue;
    PlaceValues(batch,
                values == Values::kOutput ? frame.Result("output") : frame.Operand("cotangent"),
                std::span(features).subspan(batch.first_feature), tables);
    if (values == Values::kCotangent) {
      if (batch.pooling == Pooling::kMax) {
        batch.winners = WinnersOf(frame.Operand("winners"), batch);
        any_winners = true;
      }
      frame.Operand("after");  // Only orders this call after the lookup.
      Require(batch.format == batches[0].format, "cotangent: expected one dtype for all batches");
    }
  }
}

Layout Call::layout() const {
  return {tables.data(),
          batches.data(),
          features.data(),
          static_cast<int32_t>(tables.size()),
          static_cast<int32_t>(batches.size()),
          static_cast<int32_t>(features.size())};
}

LookupCall::LookupCall(Frame& frame) : Call(frame, Values::kOutput) {
  for (Table& table : tables) {
    if (const Format format = ReadFormat(frame, 0); IsQuantized(format)) {
      AttachQuantized(table, format, frame.Operand("table"));
    } else {
      Attach(table, frame.Operand("table"));
    }
    table.map = ReadMap(frame);
  }
  if (frame.Integer("winners", 0, batches[0].pooling == Pooling::kMax)) {
    batches[0].winners = WinnersOf(frame.Result("winners"), batches[0]);
    Require(std::ranges::none_of(tables, IsQuantized, &Table::format),
            "winners: expected float tables");
  }
}

WeightGradCall::WeightGradCall(Frame& frame) : Call(frame, Values::kCotangent) {
  Require(batches.size() == 1 && batches[0].pooling != Pooling::kMax,
          "expected one batch that is not max-pooled");
  for (Table& table : tables) Attach(table, frame.Operand("table"));
  weight_grad = static_cast<float*>(
      frame.Result("weight gradient").Expect(Dtype::kFloat32, {batches[0].capacity}));
}

DenseGradCall::DenseGradCall(Frame& frame) : Call(frame, Values::kCotangent) {
  for (Table& table : tables) {
    if (frame.Flag("wanted")) Attach(table, frame.Result("table gradient"));
  }
}

NormCall::NormCall(Frame& frame) : Call(frame, Values::kCotangent) {
  norm = static_cast<float*>(frame.Result("norm").Expect(Dtype::kFloat32, {}));
}

CompactCall::CompactCall(Frame& frame) : Call(frame, Values::kCotangent) {
  for (const Table& table : tables) {
    const int64_t capacity = frame.Integer("capacity", 1, kMaxCount - id_count);
    rows.push_back({nullptr, nullptr, capacity});
    id_count += capacity;
    value_count += capacity * table.dim;
  }
  auto* ids = static_cast<int32_t*>(frame.Result("ids").Expect(Dtype::kInt32, {id_count}));
  auto* values = static_cast<float*>(frame.Result("values").Expect(Dtype::kFloat32, {value_count}));
  for (size_t t = 0; t < tables.size(); ++t) {
    rows[t].ids = ids;
    rows[t].values = values;
    ids += rows[t].capacity;
    values += rows[t].capacity * tables[t].dim;
  }
}

UpdateCall::UpdateCall(Frame& frame) : Call(frame, Values::kCotangent) {
  settings_count = static_cast<int32_t>(frame.Integer("optimizers", 1, kMaxTables));
  settings = static_cast<Settings*>(
      frame.Operand("settings").Expect(Dtype::kFloat32, {settings_count, kMaxSettings}));
  count = static_cast<int32_t*>(frame.Operand("count").Expect(Dtype::kInt32, {}));
  next_count = static_cast<int32_t*>(frame.Result("count").Expect(Dtype::kInt32, {}));
  for (Table& table : tables) {
    Training& how = training.emplace_back();
    how.kind =
        static_cast<int32_t>(frame.Integer("optimizer", Training::kFrozen, Optimizers::kSize - 1));
    if (how.kind == Training::kFrozen) continue;
    how.settings = static_cast<int32_t>(frame.Integer("settings", 0, settings_count - 1));
    how.seed = frame.Integer("seed", 0, INT64_MAX);
    how.stochastic_rounding = frame.Flag("stochastic_rounding");
    Attach(table, frame.InPlace("table"));
    how.stochastic_rounding &= table.format != Format::kFloat32;
    const Slot* slots = Visit(Optimizers{}, how.kind, [](auto o) { return +decltype(o)::kSlots; });
    for (int s = 0; s < kMaxSlots && slots[s].name; ++s) {
      const Buffer state = frame.InPlace(slots[s].name);
      how.slots[s] = static_cast<float*>(
          slots[s].per_row ? state.Expect(Dtype::kFloat32, {table.rows})
                           : state.Expect(Dtype::kFloat32, {table.rows, table.dim}));
      how.slot_widths[s] = slots[s].per_row ? 1 : table.dim;
    }
  }
}

QuantizeCall::QuantizeCall(Frame& frame) : Call(frame) {
  ReadShape(frame, from);
  to = from;
  Attach(from, frame.Operand("table"));
  AttachQuantized(to, ReadFormat(frame, kFirstQuantized), frame.Result("quantized table"));
  half_scales = frame.Flag("half_scales");
  first_row = static_cast<int32_t*>(frame.Operand("first row").Expect(Dtype::kInt32, {}));
}

FindRowsCall::FindRowsCall(Frame& frame) : Call(frame, Values::kNone) {
  Require(tables.size() == 1, "expected one table, got ", tables.size());
  tables[0].map = ReadMap(frame);
  rows = static_cast<int32_t*>(frame.Result("rows").Expect(Dtype::kInt32, {batches[0].capacity}));
}

WriteRowsCall::WriteRowsCall(Frame& frame) : Call(frame) {
  table.rows = frame.Integer("rows", 0, kMaxCount);
  count = frame.Integer("count", 0, kMaxCount);
  const int64_t width = frame.Integer("width", 1, kMaxCount);
  const Buffer data = frame.InPlace("table");
  table.data = static_cast<char*>(data.Expect(data.dtype, {table.rows, width}));
  table.row_bytes = width * data.element_bytes;
  rows = static_cast<int32_t*>(frame.Operand("rows").Expect(Dtype::kInt32, {count}));
  const Buffer given = frame.Operand("values");
  Require(data.dtype != Dtype::kOther, "table: expected floats or bytes");
  values = static_cast<char*>(given.Expect(data.dtype, {count, width}));
}

ReportCall::ReportCall(Frame& frame) : Call(frame) {
  words = static_cast<int32_t*>(
      frame.Operand("status").Expect(Dtype::kInt32, {sizeof(Fault) / sizeof(int32_t)}));
}

MoveCall::MoveCall(Frame& frame) : Call(frame) {
  const Buffer marks = frame.Operand("ruler");
  move.ruler.least_end = frame.Integer("least end", 0, kMaxCount);
  move.ruler.most_end = frame.Integer("most end", 0, kMaxCount);
  move.ruler.most_step = frame.Integer("most step", 0, kMaxCount);
  move.ruler.count = marks.size();
  move.ruler.values = IndicesOf(marks, move.ruler.count);
  Ads& ads = move.ads;
  ads.present = frame.Flag("ads");
  move.ruler.name = ads.present ? MoveFault::kBatchOffsets : MoveFault::kRuler;
  if (ads.present) {
    Require(move.ruler.count >= 1 && move.ruler.count <= kMaxCount, "batch_offsets: bad length");
    ads.features = frame.Integer("features", 0, kMaxCount);
    ads.slots = frame.Integer("max_batch_size", move.ruler.most_end, kMaxCount);
    ads.broadcast = frame.Flag("broadcast");
    move.segment_count = ads.features * move.ruler.count;
  } else {
    const Buffer segments = frame.Operand("segments");
    move.segment_count = std::max<int64_t>(segments.size() / 3 - 1, 0);
    move.segments =
        static_cast<Segment*>(segments.Expect(Dtype::kInt32, {move.segment_count + 1, 3}));
  }

  const Buffer values = frame.Operand("values"), fills = frame.Operand("fills");
  const Buffer out = frame.Result("output");
  move.element_bytes = values.element_bytes;
  Require(std::has_single_bit(static_cast<unsigned>(move.element_bytes)) &&
              out.element_bytes == move.element_bytes &&
              fills.element_bytes == move.element_bytes && fills.size() == 2 &&
              !values.shape.empty() && !out.shape.empty() &&
              std::ranges::equal(values.shape.subspan(1), out.shape.subspan(1)),
          "values: expected the element size and row shape of the output, and two fills");
  move.data = static_cast<char*>(values.data);
  move.out = static_cast<char*>(out.data);
  move.fills = static_cast<char*>(fills.data);
  move.units = move.rows = values.shape[0];
  move.out_units = move.out_rows = out.shape[0];
  move.row_bytes = move.out_rows > 0 ? out.size() / move.out_rows * move.element_bytes : 0;

  move.jagged = frame.Flag("jagged");
  if (move.jagged) {
    const Buffer offsets = frame.Operand("offsets"), out_offsets = frame.Operand("output offsets");
    move.units = std::max<int64_t>(offsets.size() - 1, 0);
    move.out_units = std::max<int64_t>(out_offsets.size() - 1, 0);
    move.offsets = IndicesOf(offsets, move.units + 1);
    move.out_offsets = IndicesOf(out_offsets, move.out_units + 1);
    Require(move.offsets.wide == move.out_offsets.wide,
            "output offsets: expected the offsets' dtype");
    Require(move.segment_count > 0 || move.out_units == 0, "segments: expected some, got none");
  }
  if (ads.present) {
    const int64_t each = ads.broadcast ? move.ruler.count - 1 : move.ruler.most_end;
    Require(ads.features * each <= move.units && ads.features * ads.slots == move.out_units,
            "expected ", ads.features * each, " bags in and ", ads.features * ads.slots,
            " out, got ", move.units, " and ", move.out_units);
  }
  Require(std::max({move.ruler.count, move.segment_count, move.units, move.out_units}) <= kMaxCount,
          "expected at most ", kMaxCount, " rows, bags and segments");
}

}  // namespace tbe
