// A layer's weights, packed for the ISA that was active at the time, with the kernels that read them.
#pragma once

#include "matmul/kernels.h"

namespace rb {

// Does not own its storage.
class Matrix {
 public:
  static int64_t storage_bytes(int64_t outputs, int64_t depth, bool int8);
  // Both take (outputs, depth) weights, as torch keeps them.
  static Matrix pack(void* storage, const float* weights, int64_t outputs, int64_t depth);
  static Matrix pack(void* storage, const int8_t* codes, const float* scales, int64_t outputs, int64_t depth,
                     bool reduce_range);

  int64_t outputs() const { return view_.outputs; }
  int64_t depth() const { return view_.depth; }
  bool is_int8() const { return view_.scales; }

  // An int8 matrix multiplies what this makes of the rows.
  void quantize(const float* rows, int64_t stride, int64_t count, void* coded, int64_t coded_stride) const {
    kernels_.quantize(view_, rows, stride, count, coded, coded_stride);
  }
  // Threads share the columns of a large matrix.
  void multiply(const Operands& operands, int threads) const;

 private:
  MatrixView view_{};
  ProductKernels kernels_{};
  int64_t panels_ = 0;
};

}  // namespace rb
