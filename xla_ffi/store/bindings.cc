#include "xla_ffi/store/bindings.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "xla_ffi/common/calls.h"
#include "xla_ffi/common/layout.h"
#include "xla_ffi/store/calls.h"
#include "xla_ffi/store/error.h"
#include "xla_ffi/store/registry.h"

namespace tbe::store {
namespace {

namespace nb = nanobind;
using NoGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
using Flat = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
// The bytes of each part of some rows, or None.
template <class Byte>
using Parts = std::array<std::optional<Flat<Byte>>, kParts>;

template <class T>
std::span<T> SpanOf(const Flat<T>& array) {
  return {array.data(), array.size()};
}

template <class Byte>
Rows RowsOf(const Shape& shape, const Parts<Byte>& parts, size_t count) {
  Rows rows{&shape, {}};
  for (int p = 0; p < kParts; ++p) {
    if (!parts[p]) continue;
    Require(parts[p]->size() == count * shape.part_bytes[p], "rows: expected ",
            count * shape.part_bytes[p], " bytes, got ", parts[p]->size());
    rows.parts[p] = reinterpret_cast<char*>(const_cast<uint8_t*>(parts[p]->data()));
  }
  return rows;
}

// A forked child has the store's memory but not its threads, and must leave its files alone.
class Handle {
 public:
  explicit Handle(Options options)
      : store_(std::make_shared<Store>(std::move(options))), number_(Register(store_)) {}
  ~Handle() {
    if (process_ != getpid()) new std::shared_ptr<Store>(store_);
  }

  int64_t number() const { return number_; }
  Store* operator->() const {
    if (process_ != getpid()) throw Error("a store cannot be used in a forked process");
    return store_.get();
  }

 private:
  const std::shared_ptr<Store> store_;
  const int64_t number_;
  const pid_t process_ = getpid();
};

Shape MakeShape(int32_t dim, int format, std::array<int64_t, kMaxSlots> slot_widths,
                std::array<uint64_t, 4> buckets, uint64_t seed, uint64_t number, float init_scale,
                uint32_t admit_after) {
  Require(1 <= dim && dim <= kMaxDim && 0 <= format && format < FloatCodecs::kSize &&
              1 <= buckets[0] && buckets[0] <= 1 << 24 && buckets[2] <= buckets[3] &&
              buckets[3] < buckets[0],
          "expected a dim, format and buckets in range");
  Shape shape{dim,
              static_cast<Format>(format),
              {},
              {buckets[0], buckets[1], buckets[2], buckets[3]},
              Mix(seed, number),
              init_scale,
              admit_after};
  shape.part_bytes[0] = int64_t{dim} * ElementBytes(shape.format);
  for (int s = 0; s < kMaxSlots; ++s) {
    Require(0 <= slot_widths[s] && slot_widths[s] <= dim, "expected state no wider than the dim");
    shape.part_bytes[1 + s] = slot_widths[s] * sizeof(float);
  }
  return shape;
}

void WriteRows(const Handle& h, int64_t table, Flat<const uint64_t> keys,
               Flat<const uint32_t> steps, Flat<const uint32_t> seen,
               const Parts<const uint8_t>& parts) {
  Require(steps.size() == keys.size() && seen.size() == keys.size(), "expected equal lengths");
  std::vector<Entry> entries(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) entries[i] = {keys(i), 0, steps(i), seen(i)};
  const Rows rows = RowsOf(h->ShapeAt(table), parts, keys.size());
  h->Write(table, std::move(entries), parts[0] ? &rows : nullptr);
}

nb::list StatsOf(const Handle& h) {
  std::vector<TableStats> all;
  {
    const nb::gil_scoped_release release;
    all = h->Stats();
  }
  nb::list list;
  for (const TableStats& s : all) {
    list.append(nb::make_tuple(s.rows, s.waiting_keys, s.hits, s.misses, s.rows_read,
                               s.rows_prefetched, s.cache_bytes, s.index_bytes, s.live_bytes,
                               s.disk_bytes, s.bytes_written));
  }
  return list;
}

template <class T>
auto ToNumpy(std::vector<T> values) {
  auto* const kept = new std::vector<T>(std::move(values));
  const nb::capsule owner(kept, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return nb::ndarray<nb::numpy, T>(kept->data(), {kept->size()}, owner);
}

template <auto kField>
auto Column(const View& view) {
  std::vector<std::remove_cvref_t<decltype(Entry{}.*kField)>> values;
  values.reserve(view.listed().size());
  for (const Listed& listed : view.listed()) values.push_back(listed.entry.*kField);
  return ToNumpy(std::move(values));
}

// The exception classes are Python's own. Paths in messages need not be UTF-8.
void Translate(const std::exception_ptr& failure, void*) {
  const auto raise = [](const char* module, const char* name, const char* message, int code) {
    const nb::object type = nb::module_::import_(module).attr(name);
    const nb::object text = nb::steal(PyUnicode_DecodeFSDefault(message));
    PyErr_SetObject(type.ptr(), (code ? type(code, text) : type(text)).ptr());
  };
  try {
    std::rethrow_exception(failure);
  } catch (const BadValue& error) {
    raise("jax_tbe", "BadValueError", error.what(), 0);
  } catch (const Error& error) {
    raise("jax_tbe.ssd", "StoreError", error.what(), error.code);
  }
}

std::string PathOf(const nb::bytes& path) { return {path.c_str(), path.size()}; }

void DefineStore(nb::module_& m) {
  using H = const Handle&;
  using Name = const std::string&;
  nb::class_<Handle>(m, "Store")
      .def("__init__",
           [](Handle* h, const nb::bytes& path, std::string schema, std::vector<Shape> shapes,
              int64_t cache_bytes, bool read_only) {
             Options options{PathOf(path), std::move(schema), std::move(shapes), cache_bytes,
                             read_only};
             const nb::gil_scoped_release release;
             new (h) Handle(std::move(options));
           })
      .def_prop_ro("number", &Handle::number)
      .def("stats", StatsOf)
      .def("write", WriteRows, NoGil())
      .def(
          "read",
          [](H h, int64_t table, Flat<const uint64_t> keys, const Parts<uint8_t>& parts,
             Flat<bool> found) {
            Require(found.size() == keys.size(), "expected equal lengths");
            h->Read(table, SpanOf(keys), RowsOf(h->ShapeAt(table), parts, keys.size()),
                    found.data());
          },
          NoGil())
      .def("prefetch",
           [](H h, int64_t table, Flat<const uint64_t> keys) {
             h->Prefetch(table, {keys.data(), keys.data() + keys.size()});
           })
      // clang-format off
      .def("evict", [](H h, int64_t table, int64_t age, int64_t seen, int64_t rows, std::optional<int64_t> waiting) { return h->Evict(table, age, seen, rows, waiting); }, NoGil())
      .def("view", [](H h, const Manifest& of, int64_t table, bool with_rows, uint64_t first, uint64_t last) { return h->ViewOf(of, table, with_rows, first, last); }, NoGil())
      .def("picture", [](H h) { return h->Picture(); }, NoGil())
      .def("snapshot_picture", [](H h, Name name) { return h->SnapshotPicture(name); }, NoGil())
      .def("step", [](H h) { return h->step(); }, NoGil())
      .def("set_step", [](H h, int32_t step) { h->SetStep(step); }, NoGil())
      .def("has_uncommitted", [](H h) { return h->HasUncommitted(); }, NoGil())
      .def("commit", [](H h) { h->Commit(); }, NoGil())
      .def("settle", [](H h) { h->Settle(); }, NoGil())
      .def("snapshot", [](H h, Name name) { h->Snapshot(name); }, NoGil())
      .def("restore", [](H h, Name name) { h->Restore(name); }, NoGil())
      .def("delete_snapshot", [](H h, Name name) { h->DeleteSnapshot(name); }, NoGil())
      .def("snapshots", [](H h) { return h->Snapshots(); }, NoGil())
      .def("close", [](H h) { h->Close(); }, NoGil())
      .def("raise_recorded", [](H h) { h->recorded()->Raise(); });
  // clang-format on
}

}  // namespace

void DefineModule(nb::module_ m) {
  nb::set_leak_warnings(false);  // JAX's caches may hold a closed store until the process ends.
  nb::register_exception_translator(Translate);
  m.attr("MOST_SEEN") = kMostSeen;
  m.attr("PARTS") = kParts;
  static constexpr HostEntry kEntry = [](Frame& frame) { Serve(frame, OwnThreads()); };
  m.attr("HOST_ENTRY") = nb::capsule(&kEntry);
  m.def("raise_recorded", RaiseAnyRecorded);
  m.def("schema_at", [](const nb::bytes& path) -> std::optional<std::string> {
    if (!Directory::HoldsStore(PathOf(path))) return std::nullopt;
    return Manifest::Read(PathOf(path)).schema;
  });
  nb::class_<Shape>(m, "Shape").def(nb::new_(&MakeShape));
  nb::class_<Manifest>(m, "Picture").def_ro("step", &Manifest::step);
  nb::class_<View>(m, "View")
      .def("keys", Column<&Entry::key>)
      .def("steps", Column<&Entry::step>)
      .def("seen", Column<&Entry::seen>)
      .def("subtract", [](View& view, const View& old) { return ToNumpy(view.Subtract(old)); })
      .def(
          "read",
          [](const View& view, Flat<const int64_t> places, const Parts<uint8_t>& parts) {
            view.Read(SpanOf(places), RowsOf(view.shape(), parts, places.size()), OwnThreads());
          },
          NoGil());
  DefineStore(m);
}

}  // namespace tbe::store
