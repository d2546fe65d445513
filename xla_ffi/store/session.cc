// Store::Session, and the sharing of the cache among tables.
#include <algorithm>
#include <numeric>

#include "xla_ffi/common/layout.h"
#include "xla_ffi/store/error.h"
#include "xla_ffi/store/store.h"

namespace tbe::store {
namespace {

constexpr int64_t kMostRemembered = 1 << 22;
constexpr int64_t kBytesPerKey = 256;  // Finding a key takes about as long as moving this much.

// Small wishes are met, and the rest get equal shares of what is left.
std::vector<int64_t> Share(int64_t total, const std::vector<int64_t>& wishes) {
  std::vector<size_t> order(wishes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return wishes[i]; });
  std::vector<int64_t> shares(wishes.size());
  for (size_t n = 0; n < order.size(); ++n) {
    shares[order[n]] = std::min<int64_t>(wishes[order[n]], total / (order.size() - n));
    total -= shares[order[n]];
  }
  return shares;
}

}  // namespace

Store::Session::Session(Store& store, bool writes, const cpu::Threads& threads)
    : store_(store),
      threads_(threads),
      lock_(writes ? store.EnterToAppend() : store.Enter(Access::kRead)) {}

Store::Session::~Session() {
  try {
    if (store_.broken_.empty()) Trim();
  } catch (const std::exception&) {
    // This call's work is done. The next Fetch trims again, and fails before it has begun.
  }
}

void Store::Session::Trim() {
  for (size_t t = 0; t < store_.tables_.size(); ++t) store_.tables_[t]->Trim(store_.quotas_[t]);
}

void Store::Session::Fetch(std::vector<Request> given, bool for_lookup) {
  const auto& tables = store_.tables_;
  Trim();
  int64_t keys = 0;
  std::vector<Request> requests;  // Short ones, by table.
  std::ranges::stable_sort(given, {}, &Request::table);
  for (const auto& [table, first_key, lines, count] : given) {
    keys += count;
    for (int64_t i = 0; i < count; i += Request::kMostKeys)
      requests.push_back(
          {table, first_key + i, lines + i, std::min(Request::kMostKeys, count - i)});
  }
  for (const auto& table : tables) table->cache().BeginCall();
  const cpu::Threads threads = threads_.For(keys * kBytesPerKey);
  std::vector<std::atomic<bool>> missed(tables.size());
  const bool remembers = for_lookup && !store_.options_.read_only && keys <= kMostRemembered;
  std::vector<FoundLines>& last = store_.last_lookup_;
  if (for_lookup) last.resize(remembers * requests.size());
  threads.Run(requests.size(), [&](int64_t i) {
    const Request& request = requests[i];
    const StoredTable& table = *tables[request.table];
    if (!for_lookup && i < std::ssize(last) && last[i].Recall(request, table)) return;
    if (!table.FindCached(request)) missed[request.table] = true;
    // How warm lines are matters only once some have had to go.
    if (for_lookup && table.departures() > 0) table.Hold(request, true);
    if (remembers && !missed[request.table]) last[i].Remember(request, table);
  });

  const bool any = std::ranges::any_of(missed, [](const auto& flag) { return flag.load(); });
  std::vector<StoredTable::Misses> misses(tables.size());
  (any ? threads : cpu::Threads()).Run(tables.size(), [&](int64_t t) {
    const std::span<const Request> own = std::ranges::equal_range(requests, t, {}, &Request::table);
    if (missed[t] && !(for_lookup && tables[t]->departures() > 0)) {
      for (const Request& request : own) tables[t]->Hold(request, for_lookup);
    }
    misses[t] = tables[t]->ListMisses(own, missed[t], for_lookup);
  });
  if (!any) return;
  LoadMisses(misses);
  for (size_t i = 0; remembers && i < requests.size(); ++i) {
    const Request& request = requests[i];
    if (missed[request.table]) last[i].Remember(request, *tables[request.table]);
  }
}

void Store::Session::LoadMisses(const std::vector<StoredTable::Misses>& misses) {
  const auto& tables = store_.tables_;
  std::vector<int64_t> wishes(tables.size());
  for (size_t t = 0; t < tables.size(); ++t) {
    const int64_t lines =
        std::max(tables[t]->index().size(), tables[t]->cache().size()) + std::ssize(misses[t].keys);
    wishes[t] = std::min(lines, kMaxCount / 2) * tables[t]->cache().line_bytes();
  }
  const std::vector<int64_t> shares = Share(store_.options_.cache_bytes, wishes);
  for (size_t t = 0; t < tables.size(); ++t)
    store_.quotas_[t] = shares[t] / tables[t]->cache().line_bytes();
  threads_.Run(tables.size(),
               [&](int64_t t) { tables[t]->Load(misses[t], store_.quotas_[t], threads_); });
}

void Store::Session::Train(const std::function<bool(const cpu::Stepped&)>& update) {
  const int32_t step = NextCount(store_.step_);
  const Stamp stamp{store_.version_ + 1, static_cast<uint32_t>(step)};
  store_.Irreversibly([&] {
    if (!update([&](int64_t t, cpu::RowUses lines) { store_.tables_[t]->Trained(lines, stamp); }))
      return;
    store_.Changed();
    store_.step_ = step;
  });
}

}  // namespace tbe::store
