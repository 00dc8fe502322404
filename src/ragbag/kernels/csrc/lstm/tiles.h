// The loops of a matrix product, over a `Dot` that says how one word is multiplied.
//
// A column's sum runs over its words in order, whatever the tile, so its bits depend on no other row.
#pragma once

#include "lstm/kernels.h"
#include "simd/vec.h"

namespace rb::RB_ISA {

constexpr int kPanelColumns = kPanelVectors * kLanes;

template <class Dot, int kRows>
RB_INLINE void multiply_tile(const Product& product, int64_t panel, int64_t first_row) {
  const MatrixView& matrix = product.matrix;
  const int64_t words = Dot::words(matrix.depth);
  const int32_t* rows[kRows];
  typename Dot::Sum sums[kRows][kPanelVectors];
  RB_UNROLL for (int r = 0; r < kRows; ++r) {
    rows[r] = static_cast<const int32_t*>(product.rows) + (first_row + r) * product.row_stride;
    RB_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Dot::start(rows[r]);
  }
  const int32_t* packed = matrix.words + panel * words * kPanelColumns;
  const auto add_word = [&](int64_t word) __attribute__((always_inline)) {
    typename Dot::Inputs inputs[kRows];
    RB_UNROLL for (int r = 0; r < kRows; ++r) inputs[r] = Dot::inputs(rows[r] + word, matrix.depth);
    RB_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const auto weights = Dot::weights(packed + v * kLanes);
      RB_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = Dot::add(sums[r][v], weights, inputs[r]);
    }
    packed += kPanelColumns;
  };
  int64_t word = 0;
  // A lone row does so little for each word that the loop's own instructions count.
  for (; kRows == 1 && word + 4 <= words; word += 4) {
    RB_UNROLL for (int i = 0; i < 4; ++i) add_word(word + i);
  }
  for (; word < words; ++word) add_word(word);
  const int64_t column = panel * kPanelColumns;
  RB_UNROLL for (int r = 0; r < kRows; ++r) {
    const float* base = product.base + (first_row + r) * product.base_stride + column;
    float* out = product.out + (first_row + r) * product.out_stride + column;
    // All loads come first, since the compiler must repeat them after a store.
    F32 results[kPanelVectors];
    RB_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      results[v] = Dot::finish(sums[r][v], rows[r], matrix, column + v * kLanes, load(base + v * kLanes));
    }
    RB_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(out + v * kLanes, results[v]);
  }
}

template <class Dot, int kRows>
RB_INLINE void multiply_panel(const Product& product, int64_t panel, int64_t row) {
  for (; row + kRows <= product.count; row += kRows) multiply_tile<Dot, kRows>(product, panel, row);
  if constexpr (kRows > 1) multiply_panel<Dot, kRows - 1>(product, panel, row);
}

template <class Dot>
void multiply(const Product& shared) {
  const Product product = shared;  // a copy that no store can alias
  for (int64_t i = 0; i < product.end_panel - product.first_panel; ++i) {
    const int64_t panel = product.backward ? product.end_panel - 1 - i : product.first_panel + i;
    multiply_panel<Dot, Dot::kTileRows>(product, panel, 0);
  }
}

}  // namespace rb::RB_ISA
