// What the extension module shows to Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "cuda/host.h"
#include "cuda/mailbox.h"
#include "xla_ffi/common/fault_log.h"
#include "xla_ffi/common/handlers.h"

namespace tbe::gpu {

template <class Platform>
void DefineModule(nanobind::module_& m) {
  m.def("targets", [] { return Targets<Platform>(Calls{}); });
  m.def("set_host_entry", [](const nanobind::capsule& entry) {
    SetHostEntry(*static_cast<const HostEntry*>(entry.data()));
  });
  m.def("collect_faults", CollectFaults);
  m.def("take_fault", [] {
    CollectFaults();
    return TakeFault();
  });
}

}  // namespace tbe::gpu
