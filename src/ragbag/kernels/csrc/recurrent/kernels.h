// What each ISA gives a recurrent layer, beside its matrix products.
#pragma once

#include "base/types.h"

namespace rb {

// All that tells one kind of recurrent layer from another.
struct CellKind {
  int gates;
  // Whether `update` takes the recurrent product apart, with its own bias, instead of added into the gates.
  bool splits_products;
  // `gates` holds them in torch's order, each of `units`, a multiple of lanes, and is overwritten.
  void (*update)(float* gates, const float* recurrent, int64_t units, float* c, float* h);
};

struct RecurrentKernels {
  int lanes;
  // Decodes a row. If a value is NaN or past `limit`, gives zeros and false.
  bool (*read_row)(const TableView& table, int64_t row, float limit, float* out);
  CellKind lstm, gru;
};

}  // namespace rb
