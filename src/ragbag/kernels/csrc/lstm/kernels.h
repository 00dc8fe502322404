// What each ISA gives the LSTM: matrix products and the cell update.
#pragma once

#include "base/types.h"

namespace rb {

constexpr int kPanelVectors = 4;
constexpr int kMaxLanes = 16;

RB_INLINE constexpr int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }

// Weights as kernels/lstm_packing.py lays them out: [panel][word][column of the panel], where a panel has
// kPanelVectors vectors of output columns and a word is one float32 or four int8 codes.
struct MatrixView {
  const int32_t* words;
  const float* scales;  // one a column, and null for fp32
  const float* sums;    // of each column's codes
  int64_t depth;        // inputs
  int64_t panels;
};

// Word w holds inputs w, w + n, w + 2n and w + 3n, where n is this. Whole vectors of floats then become
// words with no shuffle.
RB_INLINE constexpr int64_t code_words(int64_t depth) { return (depth + 3) / 4; }

// A quantized row of activations, each standing for (code + shift) * step. Its words follow it.
struct CodedRow {
  float step;
  float shift;
  int32_t start;  // of every sum: it cancels the offset that made the weights unsigned
  int32_t unused[kMaxLanes - 3];
};

// The widening kernel keeps 16-bit codes, in two planes this many words apart.
RB_INLINE constexpr int64_t plane_words(int64_t depth) { return round_up(code_words(depth), kMaxLanes); }
RB_INLINE constexpr int64_t coded_row_words(int64_t depth) { return kMaxLanes + 2 * plane_words(depth); }

// out = base + rows * matrix, for the panels in [first_panel, end_panel). Strides count 32-bit words.
struct Product {
  MatrixView matrix;
  const void* rows;  // floats for an fp32 matrix, else CodedRows
  int64_t row_stride;
  int64_t count;
  const float* base;  // may be `out`
  int64_t base_stride;
  float* out;
  int64_t out_stride;
  int64_t first_panel;
  int64_t end_panel;
  bool backward;  // the order of the panels, which changes only what stays in cache
};

struct Int8Kernels {
  // Writes `count` CodedRows, coded_row_words(depth) apart.
  void (*quantize)(const float* rows, int64_t stride, int64_t count, int64_t depth, void* out);
  void (*multiply)(const Product& product);
};

struct LstmDotKernels {
  int weight_offset;  // added to each code when packing
  Int8Kernels reduced_range;
  Int8Kernels full_range;
};

struct LstmFloatKernels {
  int lanes;
  // Decodes a row. If a value is NaN or past `limit`, gives zeros and false.
  bool (*read_row)(const TableView& table, int64_t row, float limit, float* out);
  void (*multiply)(const Product& product);
  // `gates` holds torch's four, each of `units`, a multiple of lanes, and is overwritten.
  void (*update_cell)(float* gates, int64_t units, float* c, float* h);
};

}  // namespace rb
