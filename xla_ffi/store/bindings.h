// What Python sees of the store. jax_tbe/ssd checks users' arguments first.
#pragma once

#include <nanobind/nanobind.h>

namespace tbe::store {

void DefineModule(nanobind::module_ m);

}  // namespace tbe::store
