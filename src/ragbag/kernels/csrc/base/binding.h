// What the binding files share. Bindings convert nothing: Python passes exact, contiguous arrays.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "base/types.h"
#include "base/watch.h"

namespace nb = nanobind;

namespace rb {

template <class T, class... Shape>
using Array = nb::ndarray<T, Shape..., nb::c_contig, nb::device::cpu>;
using IntArray = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// For what the Python layer has already ensured, and memory safety rests on.
inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline IntView int_view(const IntArray& array) {
  const bool wide = array.dtype() == nb::dtype<int64_t>();
  require(wide || array.dtype() == nb::dtype<int32_t>(), "expected an int32 or int64 array");
  return {array.data(), wide};
}

// Releases the GIL for work that checks whether to stop. Ctrl-C stops it, and so does its thread's stop
// check.
class Interruptible {
  static void ask_python();

  Watch watch_{ask_python};  // first, so that an error that it holds is freed under the GIL
  nb::gil_scoped_release released_;
};

// _native.Table, which keeps its storage alive.
struct Table {
  Array<const uint8_t, nb::ndim<2>> storage;
  TableView view;
};

// `const Binding binding([](nb::module_& m) { ... });` in a binding file adds its functions to the module.
struct Binding {
  explicit Binding(void (*bind)(nb::module_&));
};

}  // namespace rb
