#pragma once

#include "base/binding.h"

namespace rb {

// The owner of `size` uninitialised floats, which `data` is set to. Needs the GIL.
nb::object new_floats(int64_t size, float** data);
// The same, as a numpy array.
nb::object new_result(int64_t size, float** data);

}  // namespace rb
