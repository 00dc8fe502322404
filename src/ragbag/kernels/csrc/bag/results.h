#pragma once

#include "base/binding.h"

namespace rb {

// An uninitialised float32 numpy array that owns its memory, which `data` is set to. Needs the GIL.
nb::object new_result(int64_t size, float** data);

}  // namespace rb
