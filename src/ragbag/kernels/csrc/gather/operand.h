// A numpy array or a torch tensor, read in place. Converting in Python would cost more than a small gather.
#pragma once

#include "base/binding.h"

namespace rb {

constexpr int kMaxAxes = 64;

class Operand {
 public:
  using Kind = nb::dlpack::dtype_code;

  // Python converts what this cannot open, and calls again.
  explicit Operand(nb::handle object);
  ~Operand();
  Operand(const Operand&) = delete;
  Operand& operator=(const Operand&) = delete;

  bool is_open() const { return item_bytes > 0; }
  bool is_index() const { return is_open() && kind == Kind::Int && item_bytes >= 4; }
  // A new contiguous array of this one's dtype and library.
  nb::object allocate_like(int axes, const int64_t* sizes, uint8_t** memory) const;

  const uint8_t* data = nullptr;
  int ndim = 0, item_bytes = 0;
  Kind kind = Kind::Int;
  // Strides are in bytes. An array of no axes also reads as one of a single element.
  int64_t shape[kMaxAxes], strides[kMaxAxes];

 private:
  void open_array();
  void open_tensor();

  nb::handle object_;
  Py_buffer buffer_{};
};

}  // namespace rb
