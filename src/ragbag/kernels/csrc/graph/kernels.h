// What each ISA gives a graph. Kernels write exactly their results, but may read a vector past an operand's
// end.
#pragma once

#include "base/types.h"

namespace rb {

// Room that every buffer leaves after its last value.
constexpr int64_t kOverread = 64;

// out[i] = f(a[i], b[i], c[i]). A bool is a float, 0 or 1. Returns false if it divided an integer by zero.
using Pointwise = bool (*)(void* out, const void* a, const void* b, const void* c, int64_t count);

// Named "function:type of its operands", as graph/operators.py names them. A list ends with a null name.
struct NamedPointwise {
  const char* name;
  Pointwise function;
};

// `rows` rows of `width` values. Strides count values.
struct Block {
  float* out;
  int64_t out_stride;
  const float* in;
  int64_t in_stride;
  int64_t rows, width;
};

// out (m, n) = left (m, k) * right (k, n). Each sum runs over k in order.
struct MatrixProduct {
  float* out;
  int64_t out_stride;
  const float* left;
  int64_t left_stride, left_step;
  const float* right;
  int64_t right_stride;
  int64_t m, n, k;
};

struct RowKernels {
  // Copies, stepping through each row of `in` by `in_step`.
  void (*copy)(const Block& block, int64_t in_step);
  void (*softmax)(const Block& block);
  void (*layer_norm)(const Block& block, float eps);
  // One sum for each row.
  void (*sum_rows)(const Block& block);
  // One row of sums, each added from the first row down.
  void (*sum_columns)(const Block& block);
  void (*multiply)(const MatrixProduct& product);
};

struct PointwiseKernels {
  const NamedPointwise* functions;
};

}  // namespace rb
