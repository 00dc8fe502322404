// A request's arrays as Python holds them.
#pragma once

#include "base/binding.h"
#include "graph/call.h"

namespace rb {

// Reads a numpy array's own fields, because the buffer protocol takes longer than a small model's lookups.
// These leading fields are part of numpy's ABI, which its C macros compile into every extension.
struct NumpyArray {
  struct Type {
    PyObject head;
    PyTypeObject* scalar;
    char kind, code, byte_order;
  };

  PyObject head;
  char* data;
  int rank;
  const Py_ssize_t *shape, *strides;
  PyObject* base;
  const Type* type;
  int flags;

  // Null for anything else, subclasses included.
  static const NumpyArray* of(nb::handle object) {
    static const nb::handle ndarray = nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
    return object.type().is(ndarray) ? reinterpret_cast<const NumpyArray*>(object.ptr()) : nullptr;
  }

  // 'f' for float32, 'q' for int32 and int64, and '?' for bool. 0 for another type or layout.
  char format() const {
    constexpr int kContiguousAndAligned = 0x101;
    if ((flags & kContiguousAndAligned) != kContiguousAndAligned || type->byte_order == '>') return 0;
    if (type->code == 'i' || type->code == 'l' || type->code == 'q') return 'q';
    return type->code == 'f' || type->code == '?' ? type->code : 0;
  }
  int item_bytes() const { return type->code == '?' ? 1 : type->code == 'f' || type->code == 'i' ? 4 : 8; }
  IntView ints() const { return {data, item_bytes() == 8}; }
  int64_t size() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }
};

// _native.Call
struct HeldCall {
  Call call;
  std::vector<nb::object> arrays;
  std::vector<std::vector<int64_t>> numbers;
  // Calls with equal keys share a plan: a byte for each input that says whether it is shared, then each
  // length.
  nb::bytes key;
  int64_t ragged_ids = 0;
};

}  // namespace rb
