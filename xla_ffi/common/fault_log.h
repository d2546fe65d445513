// Words for faults, and the record that `jax_tbe.check()` reads.
#pragma once

#include <optional>
#include <string>

#include "xla_ffi/common/fault.h"

namespace tbe {

std::string Describe(const Fault& fault);

// Keeps and logs the fault unless an earlier one is still waiting. Thread-safe.
void RecordFault(const Fault& fault);

// Returns the waiting fault's description and clears it. Thread-safe.
std::optional<std::string> TakeFault();

}  // namespace tbe
