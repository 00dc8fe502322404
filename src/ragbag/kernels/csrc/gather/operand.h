// numpy arrays and torch tensors, read and made in place. Doing so in Python costs more than a small gather.
#pragma once

#include "base/binding.h"

namespace rb {

constexpr int kMaxAxes = 64;

// The library and dtype of an array, which its result shares.
struct ArrayType {
  using Kind = nb::dlpack::dtype_code;

  nb::handle object;
  bool is_tensor = false;
  Kind kind = Kind::Int;
  int item_bytes = 0;

  // A contiguous array over memory from `allocate`, which it keeps alive.
  nb::object wrap(const nb::object& block, uint8_t* memory, int axes, const int64_t* sizes) const;
};

class Operand : public ArrayType {
 public:
  // Python converts what this cannot open, and calls again. `data` lasts as long as the object does.
  explicit Operand(nb::handle array);

  bool is_open() const { return item_bytes > 0; }
  bool is_index() const { return is_open() && kind == Kind::Int && item_bytes >= 4; }

  const uint8_t* data = nullptr;
  int ndim = 0;
  // Strides are in bytes. An array of no axes also reads as one of a single element.
  int64_t shape[kMaxAxes], strides[kMaxAxes];

 private:
  void open_array(const Py_buffer& buffer);
  void open_tensor();
};

// Room for `bytes` from `*memory`, which starts a cache line. numpy owns it, and asks for huge pages if it is
// large.
nb::object allocate(double bytes, uint8_t** memory);

}  // namespace rb
