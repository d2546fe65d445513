// The open stores, by the numbers that compiled programs know them by.
#pragma once

#include "xla_ffi/store/store.h"

namespace tbe::store {

// Numbers are never reused, and keep no store alive.
int64_t Register(const std::shared_ptr<Store>& store);
// Throws if it is gone.
std::shared_ptr<Store> Registered(int64_t number);

// Adds to the store's `recorded()`, also if the store is gone. If it is closed, and its path has
// been opened again, the new store is told in its place.
void RecordFailure(int64_t number, std::exception_ptr failure);
// Throws and clears one failure of any store.
void RaiseAnyRecorded();

}  // namespace tbe::store
