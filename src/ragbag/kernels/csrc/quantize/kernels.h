#pragma once

#include "base/types.h"

namespace rb {

// The int4 search works on up to this many rows at once, and needs scratch for them.
constexpr int64_t kRowsSearchedAtOnce = 16;

// Quantizers return the first row that is not finite or that the format cannot hold, or -1.
struct QuantizeKernels {
  int64_t (*to_fp32)(const float* values, int64_t rows, int64_t dim, uint8_t* out);
  int64_t (*to_fp16)(const float* values, int64_t rows, int64_t dim, uint8_t* out);
  int64_t (*to_int8)(const float* values, int64_t rows, int64_t dim, uint8_t* out);
  void (*dequantize)(const TableView& table, int64_t first, int64_t count, float* out);
};

struct Int4Kernels {
  int64_t (*to_int4)(const float* values, int64_t rows, int64_t dim, uint8_t* out, float* scratch);
};

}  // namespace rb
