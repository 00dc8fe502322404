#pragma once

#include "base/types.h"

namespace rb {

struct QuantizeKernels {
  // Returns the first row that is not finite or that the format cannot hold, or -1.
  int64_t (*quantize)(const float* values, int64_t rows, int64_t dim, Format format, uint8_t* out);
  void (*dequantize)(const TableView& table, int64_t first, int64_t count, float* out);
};

}  // namespace rb
