#include "xla_ffi/store/calls.h"

#include <algorithm>
#include <cstdio>

#include "xla_ffi/common/fault_log.h"
#include "xla_ffi/cpu/memory.h"
#include "xla_ffi/cpu/ops.h"
#include "xla_ffi/cpu/pieces.h"
#include "xla_ffi/store/error.h"
#include "xla_ffi/store/registry.h"

namespace tbe::store {
namespace {

// jax_tbe/ssd/_calls.py has the other side of all of these.
enum class Kind { kLookup, kWeightGrad, kUpdate, kNumber, kStep };

// Every call's last result before the token.
struct Report {
  enum class Failure : int32_t { kNone, kBadValue, kStore, kMemory };
  Failure failure;
  int32_t code;
  char message[1016];
};

// Gives a call's batches the cache lines of their keys for ids. An id that came negative stays.
class Keyed {
 public:
  Keyed(Call& call, Frame& frame) : call_(call) {
    for (const Batch& batch : call.batches) {
      Require(!batch.ids.wide, "ids: expected int32");
      keys_.push_back(frame.Operand("keys").ExpectKeys(batch.capacity));
    }
  }

  // One for each feature, or none if the offsets are bad.
  std::vector<Request> Requests(const Store& store) {
    const std::vector<Shape>& shapes = store.options().shapes;
    Require(std::ranges::equal(call_.tables, shapes, {}, &Table::dim, &Shape::dim),
            "tables: expected the dims of the store's");
    store_ = &store;
    if (cpu::CheckOffsets(call_) != kNoFault) return {};
    for (Batch& batch : call_.batches) {
      const auto* const ids = static_cast<const int32_t*>(batch.ids.data);
      batch.ids.data = lines_.emplace_back(ids, ids + batch.capacity).data();
    }
    std::vector<Request> requests;
    for (const Feature& feature : call_.features) {
      const Indices offsets = call_.batches[feature.batch].offsets;
      const int64_t first = offsets[feature.first_bag];
      requests.push_back({feature.table, keys_[feature.batch] + first,
                          lines_[feature.batch].data() + first,
                          offsets[feature.end_bag()] - first});
    }
    return requests;
  }

  // For a request whose rows are not needed: only keys of other buckets are marked.
  void MarkForeign(const Request& request) const {
    const Buckets& buckets = store_->options().shapes[request.table].buckets;
    if (buckets.OwnsAll()) return;
    for (int64_t i = 0; i < request.count; ++i) {
      if (request.lines[i] >= 0 && !buckets.Owns(request.keys[i]))
        request.lines[i] = Request::kForeign;
    }
  }

  void Attach(int64_t t, const Store::Session& session) const {
    const Rows rows = session.cache(t).rows();
    Table& table = call_.tables[t];
    Require(table.format == rows.shape->format, "tables: expected the dtypes of the store's");
    table.data = rows.parts[0];
    table.rows = session.cache(t).size();
  }

  // Throws the fault, in terms of keys.
  void Raise(FaultKey key, const Store::Session* session) const {
    if (key == kNoFault) return;
    Fault fault = Explain(key, call_.layout(), call_.move);
    if (fault.kind == FaultKind::kId && fault.value == Request::kForeign) {
      const Buckets& buckets = store_->options().shapes[fault.table].buckets;
      throw BadValue(Text("bags.ids: feature ", fault.feature, ", position ", fault.place, ": ",
                          buckets.Refusal(keys_[OwnerOf(key)][fault.place]),
                          ". Pass skip_bad_ids=True to pass over such keys"));
    }
    if (fault.kind == FaultKind::kGradient)
      fault.place = static_cast<int64_t>(session->cache(fault.table).keys()[fault.place]);
    throw BadValue(Describe(fault));
  }

  const std::vector<const uint64_t*>& keys() const { return keys_; }
  const std::vector<std::vector<int32_t>>& lines() const { return lines_; }

 private:
  Call& call_;
  const Store* store_ = nullptr;
  std::vector<const uint64_t*> keys_;
  std::vector<std::vector<int32_t>> lines_;
};

// A call, once its frame has been read.
struct Job {
  std::function<void(Store&)> run;
  std::function<void()> spoil;  // Fills the results for a run that was cut short.
};

// Reads the end of the frame and runs a job.
void Finish(Frame& frame, int64_t number, bool record, const Job& job) {
  auto* const report = static_cast<Report*>(
      frame.Result("report").Expect(Dtype::kInt32, {sizeof(Report) / sizeof(int32_t)}));
  frame.Operand("token");
  frame.Result("token");
  frame.Finish();
  *report = {};
  const auto fail = [&](Report::Failure failure, const std::exception& error) {
    report->failure = failure;
    std::snprintf(report->message, sizeof report->message, "%s", error.what());
    if (failure != Report::Failure::kBadValue) job.spoil();
    if (record) RecordFailure(number, std::current_exception());
  };
  try {
    job.run(*Registered(number));
  } catch (const BadValue& error) {
    fail(Report::Failure::kBadValue, error);
  } catch (const Error& error) {
    report->code = error.code;
    fail(Report::Failure::kStore, error);
  } catch (const std::bad_alloc& error) {
    fail(Report::Failure::kMemory, error);
  }
}

uint32_t* Word(const Buffer& buffer) {
  return static_cast<uint32_t*>(buffer.Expect(Dtype::kUint32, {}));
}

void FetchAll(Keyed& keyed, Store& store, Store::Session& session, bool for_lookup) {
  session.Fetch(keyed.Requests(store), for_lookup);
  for (size_t t = 0; t < store.options().shapes.size(); ++t) keyed.Attach(t, session);
}

using Runner = std::function<void(const Job&)>;

void ServeLookup(Frame& frame, const cpu::Threads& threads, const Runner& runner) {
  LookupCall call(frame);
  Write(call.status, Fault{});
  Keyed keyed(call, frame);
  uint32_t* const version = Word(frame.Result("version"));
  const Batch batch = call.batches[0];
  const auto run = [&](Store& store) {
    Store::Session session(store, false, threads);
    *version = static_cast<uint32_t>(session.version());
    FetchAll(keyed, store, session, true);
    keyed.Raise(cpu::Execute(call, threads), &session);
  };
  runner({run, [&] {
            *version = 0;
            cpu::Fill(batch.values, batch.format, 0, batch.value_count, NotANumber());
            if (batch.winners) std::fill_n(batch.winners, batch.value_count, -1);
          }});
}

void ServeWeightGrad(Frame& frame, const cpu::Threads& threads, const Runner& runner) {
  WeightGradCall call(frame);
  Write(call.status, Fault{});
  Keyed keyed(call, frame);
  const uint32_t version = *Word(frame.Operand("version"));
  const auto run = [&](Store& store) {
    Store::Session session(store, false, threads);
    if (version != static_cast<uint32_t>(session.version())) {
      throw Error(
          "the gradient of bags.weights needs the rows that the lookup read, but the store has "
          "changed since. Call the pullback before `apply`");
    }
    FetchAll(keyed, store, session, false);
    keyed.Raise(cpu::Execute(call, threads), &session);
  };
  runner({run, [&] { std::fill_n(call.weight_grad, call.batches[0].capacity, NotANumber()); }});
}

void AttachState(Training& training, const Cache& cache) {
  const Rows rows = cache.rows();
  training.keys = cache.keys();
  for (int s = 0; s < kMaxSlots; ++s) {
    Require(training.slot_widths[s] * int64_t{sizeof(float)} == rows.shape->part_bytes[1 + s],
            "optimizer: expected the store's");
    training.slots[s] = reinterpret_cast<float*>(rows.parts[1 + s]);
  }
}

// A compacted gradient's ids, if any says that its key was met more than once. Otherwise null.
const int32_t* Repeats(const UpdateCall& call) {
  const Batch& batch = call.batches[0];
  if (call.batches.size() > 1 || batch.bags != batch.capacity) return nullptr;
  const auto* const ids = static_cast<const int32_t*>(batch.ids.data);
  int32_t any = 0;
  for (int64_t i = 0; i < batch.capacity; ++i) any |= ids[i] > 0;
  return any ? ids : nullptr;
}

// Passes on a request's lines, each as often as its key was met.
void PassRepeated(const Request& request, const int32_t* repeats, const cpu::Stepped& stepped) {
  constexpr int64_t kStep = INT32_MAX / kMostSeen;
  uint32_t lines[kStep];
  int32_t bounds[kStep + 1] = {};
  for (int64_t i = 0; i < request.count;) {
    int64_t count = 0;
    for (; count < kStep && i < request.count; ++i) {
      if (request.lines[i] < 0 || request.lines[i] == Request::kForeign) continue;
      lines[count] = request.lines[i];
      bounds[count + 1] = bounds[count] + Min<int32_t>(repeats[i], kMostSeen - 1) + 1;
      ++count;
    }
    stepped(request.table, {lines, bounds, count});
  }
}

void ServeUpdate(Frame& frame, const cpu::Threads& threads, const Runner& runner) {
  UpdateCall call(frame);
  Write(call.status, Fault{});
  *call.next_count = 0;
  Keyed keyed(call, frame);
  const auto frozen = [&](int64_t t) { return call.training[t].kind == Training::kFrozen; };
  const auto run = [&](Store& store) {
    const int32_t* const repeats = Repeats(call);
    Store::Session session(store, true, threads);
    std::vector<Request> requests = keyed.Requests(store);
    std::erase_if(requests, [&](const Request& request) {
      if (frozen(request.table)) keyed.MarkForeign(request);
      return frozen(request.table);
    });
    session.Fetch(requests, false);
    for (size_t t = 0; t < call.tables.size(); ++t) {
      call.tables[t].rows = kMaxCount;
      if (frozen(t)) continue;
      keyed.Attach(t, session);
      AttachState(call.training[t], session.cache(t));
    }
    const int32_t step = session.step();
    call.count = &step;
    FaultKey fault = kNoFault;
    session.Train([&](const cpu::Stepped& stepped) {
      fault = cpu::Execute(call, threads, repeats ? cpu::Stepped() : stepped);
      if (SpoilsBatch(fault)) return false;
      for (const Request& request : requests) {
        if (repeats)
          PassRepeated(request, repeats + (request.lines - keyed.lines()[0].data()), stepped);
      }
      return true;
    });
    keyed.Raise(fault, &session);
  };
  runner({run, [] {}});
}

// Gives equal keys equal ids, so that the calls of array tables can sum their gradients. The id
// is the key's first place among all the batches' keys.
void ServeNumber(Frame& frame, const Runner& runner) {
  NormCall call(frame);
  Write(call.status, Fault{});
  *call.norm = 0;
  Keyed keyed(call, frame);
  int64_t total = 0;
  for (const Batch& batch : call.batches) total += batch.capacity;
  auto* const out = static_cast<int32_t*>(frame.Result("ids").Expect(Dtype::kInt32, {total}));
  const auto spoil = [&] { std::fill_n(out, total, kSpoilt); };
  const auto run = [&](Store& store) {
    spoil();
    for (const Request& request : keyed.Requests(store)) keyed.MarkForeign(request);
    keyed.Raise(cpu::CheckOffsets(call), nullptr);
    std::vector<uint64_t> keys;
    for (size_t b = 0; b < call.batches.size(); ++b)
      keys.insert(keys.end(), keyed.keys()[b], keyed.keys()[b] + call.batches[b].capacity);
    const std::vector<int32_t> firsts = FirstPlaces(keys);
    for (size_t b = 0, at = 0; b < call.batches.size(); ++b) {
      for (const int32_t line : keyed.lines()[b]) {
        out[at] = line < 0 || line == Request::kForeign ? line : firsts[at];
        ++at;
      }
    }
  };
  runner({run, spoil});
}

void ServeStep(Frame& frame, const Runner& runner) {
  auto* const step = static_cast<int32_t*>(frame.Result("step").Expect(Dtype::kInt32, {}));
  runner({[&](Store& store) { *step = store.step(); }, [&] { *step = 0; }});
}

}  // namespace

void Serve(Frame& frame, const cpu::Threads& threads) {
  const auto kind = static_cast<Kind>(frame.Integer("kind", 0, static_cast<int>(Kind::kStep)));
  const int64_t number = frame.Integer("store", 0, INT64_MAX);
  const bool record = frame.Flag("record");
  const Runner runner = [&](const Job& job) { Finish(frame, number, record, job); };
  switch (kind) {
    case Kind::kLookup:
      return ServeLookup(frame, threads, runner);
    case Kind::kWeightGrad:
      return ServeWeightGrad(frame, threads, runner);
    case Kind::kUpdate:
      return ServeUpdate(frame, threads, runner);
    case Kind::kNumber:
      return ServeNumber(frame, runner);
    case Kind::kStep:
      return ServeStep(frame, runner);
  }
}

}  // namespace tbe::store
