// Products of rows with a packed matrix, as each ISA gives them to recurrent and dense layers.
#pragma once

#include "base/types.h"

namespace rb {

constexpr int kPanelVectors = 4;
constexpr int kMaxLanes = 16;
constexpr int kGroupWords = 4;

// Weights are laid out [panel][word][column of the panel], where a panel has kPanelVectors vectors of output
// columns and a word is one float32 or four int8 codes. The last panel has only the vectors that it needs.
struct MatrixView {
  const int32_t* words;
  const float* scales;  // one a column, and null for fp32
  const float* sums;    // of each column's codes
  int64_t depth;        // inputs
  int64_t outputs;
  // For short_sums.h, or null: the most that each group's two squared norms may be, laid out as a row's are.
  const int32_t* norm_limits;
};

// Word w holds inputs w, w + n, w + 2n and w + 3n, where n is this. Whole vectors of floats then become
// words with no shuffle.
RB_INLINE constexpr int64_t code_words(int64_t depth) { return (depth + 3) / 4; }

// A quantized row of activations, each standing for (code + shift) * step. Its words follow it.
struct CodedRow {
  float step;
  float shift;
  int32_t start;  // of every sum: it cancels the offset that made the weights unsigned
  int32_t has_norms;
  int32_t unused[kMaxLanes - 4];
};

// The widening kernel keeps 16-bit codes, in two planes this many words apart. Others may use the second.
RB_INLINE constexpr int64_t plane_words(int64_t depth) { return round_up(code_words(depth), kMaxLanes); }
RB_INLINE constexpr int64_t coded_row_words(int64_t depth) { return kMaxLanes + 2 * plane_words(depth); }

// out = base + rows * matrix. Strides count 32-bit words.
struct Operands {
  const void* rows;  // floats for an fp32 matrix, else CodedRows
  int64_t row_stride;
  int64_t count;
  const float* base;  // may be `out`, and is read in whole vectors
  int64_t base_stride;
  float* out;
  int64_t out_stride;
  bool backward;  // the order of the panels, which changes only what stays in cache
  bool relu;
  const float* second_base = nullptr;  // if any, added to `base` first
  int64_t second_base_stride = 0;
};

// The share of a product that lies in the panels [first_panel, end_panel).
struct Product : Operands {
  MatrixView matrix;
  int64_t first_panel, end_panel;
};

struct ProductKernels {
  // Writes `count` CodedRows of coded_row_words(depth). A row that is not finite multiplies to NaN. Null for
  // fp32.
  void (*quantize)(const MatrixView& matrix, const float* rows, int64_t stride, int64_t count, void* out,
                   int64_t out_stride);
  void (*multiply)(const Product& product);
  bool uses_norm_limits = false;
};

struct Fp32Products {
  int lanes;
  ProductKernels kernels;
};

struct Int8Products {
  int weight_offset;  // added to each code when packing
  ProductKernels reduced_range, full_range;
};

}  // namespace rb
