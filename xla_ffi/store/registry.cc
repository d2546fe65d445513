#include "xla_ffi/store/registry.h"

#include <map>

#include "xla_ffi/store/error.h"

namespace tbe::store {
namespace {

struct Known {
  std::weak_ptr<Store> store;
  std::shared_ptr<Recorded> recorded;

  bool IsOpen() const {
    const std::shared_ptr<Store> alive = store.lock();
    return alive && !alive->closed();
  }
};

std::mutex registry_mutex;
auto& registry = *new std::map<int64_t, Known>;  // Guarded by registry_mutex.
auto& paths = *new std::vector<std::string>(1);  // By number, from 1. Likewise.
auto& recorded_of_none = *new Recorded;

}  // namespace

int64_t Register(const std::shared_ptr<Store>& store) {
  const std::lock_guard lock(registry_mutex);
  const int64_t number = paths.size();
  paths.push_back(store->options().path);
  registry[number] = {store, store->recorded()};
  return number;
}

std::shared_ptr<Store> Registered(int64_t number) {
  const std::lock_guard lock(registry_mutex);
  const auto found = registry.find(number);
  auto store = found == registry.end() ? nullptr : found->second.store.lock();
  if (!store) throw Error("the store that this program was compiled for is closed");
  return store;
}

void RecordFailure(int64_t number, std::exception_ptr failure) {
  const std::lock_guard lock(registry_mutex);
  const auto found = registry.find(number);
  if (number < std::ssize(paths) && (found == registry.end() || !found->second.IsOpen())) {
    for (const auto& [other, known] : registry) {
      if (paths[other] != paths[number] || !known.IsOpen()) continue;
      return known.recorded->Add(std::make_exception_ptr(Error(Text(
          "a compiled call was refused, since its function was traced with an earlier Store of ",
          paths[number],
          ", which is closed. Define the function again, or call jax.clear_caches()"))));
    }
  }
  (found == registry.end() ? recorded_of_none : *found->second.recorded).Add(failure);
}

void RaiseAnyRecorded() {
  const std::lock_guard lock(registry_mutex);
  for (auto at = registry.begin(); at != registry.end();) {
    at->second.recorded->Raise();
    at = at->second.store.expired() ? registry.erase(at) : std::next(at);
  }
  recorded_of_none.Raise();
}

}  // namespace tbe::store
