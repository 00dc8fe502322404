// The loops of a matrix product, over a `Dot` that says how one word is multiplied.
//
// A column's sum runs over its words and blocks in order, whatever the tile, so its bits depend on no other
// row.
#pragma once

#include "matmul/kernels.h"
#include "simd/vec.h"

namespace rb::RB_ISA {

constexpr int kPanelColumns = kPanelVectors * kLanes;
constexpr int64_t kWordBytes = 4 * kPanelColumns;

// Some of a panel's words. While all rows pass them, the next block is fetched a line at a time.
struct Block {
  int64_t panel, first_word, words;
  uintptr_t next;
  int64_t step;  // bytes for each word of each tile
};

template <class Dot, int kVectors>
RB_INLINE void finish_row(const Product& product, const typename Dot::Sum* sums, const int32_t* row,
                          int64_t number, int64_t column, int last_lanes) {
  // A NaN passes either floor.
  const F32 floor = splat(product.relu ? 0.0f : -__builtin_inff());
  const float* base = product.base + number * product.base_stride + column;
  float* out = product.out + number * product.out_stride + column;
  // All loads come first, since the compiler must repeat them after a store.
  F32 results[kVectors];
  RB_UNROLL for (int v = 0; v < kVectors; ++v) results[v] = load(base + v * kLanes);
  if (product.second_base) {
    const float* second = product.second_base + number * product.second_base_stride + column;
    RB_UNROLL for (int v = 0; v < kVectors; ++v) results[v] = results[v] + load(second + v * kLanes);
  }
  RB_UNROLL for (int v = 0; v < kVectors; ++v) results[v] =
      max(floor, Dot::finish(sums[v], row, product.matrix, column + v * kLanes, results[v]));
  RB_UNROLL for (int v = 0; v < kVectors - 1; ++v) store(out + v * kLanes, results[v]);
  store_first(out + (kVectors - 1) * kLanes, results[kVectors - 1], last_lanes);
}

struct RowsFrom {
  int64_t first;

  RB_INLINE int64_t operator[](int i) const { return first + i; }
};

template <class Dot, int kRows, int kVectors, class RowNumbers>
RB_INLINE void multiply_tile(const Product& product, Block& block, RowNumbers numbers) {
  const MatrixView& matrix = product.matrix;
  const int64_t words = block.words, panel = block.panel;
  const int32_t* rows[kRows];
  typename Dot::Sum sums[kRows][kVectors];
  RB_UNROLL for (int r = 0; r < kRows; ++r) {
    rows[r] = static_cast<const int32_t*>(product.rows) + numbers[r] * product.row_stride + block.first_word;
    RB_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::start(rows[r]);
  }
  const int32_t* packed =
      matrix.words + panel * Dot::words(matrix.depth) * kPanelColumns + block.first_word * kVectors * kLanes;
  // The side with fewer vectors stays in registers.
  const auto add_word = [&](int64_t word) __attribute__((always_inline)) {
    if constexpr (kRows <= kVectors) {
      typename Dot::Inputs inputs[kRows];
      RB_UNROLL for (int r = 0; r < kRows; ++r) inputs[r] = Dot::inputs(rows[r] + word, matrix.depth);
      RB_UNROLL for (int v = 0; v < kVectors; ++v) {
        const auto weights = Dot::weights(packed + v * kLanes);
        RB_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = Dot::add(sums[r][v], weights, inputs[r]);
      }
    } else {
      decltype(Dot::weights(packed)) weights[kVectors];
      RB_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = Dot::weights(packed + v * kLanes);
      RB_UNROLL for (int r = 0; r < kRows; ++r) {
        const auto inputs = Dot::inputs(rows[r] + word, matrix.depth);
        RB_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], weights[v], inputs);
      }
    }
    packed += kVectors * kLanes;
  };
  int64_t word = 0;
  // A lone row does so little for each word that the loop's own instructions count.
  for (; kRows == 1 && word + 4 <= words; word += 4) {
    RB_UNROLL for (int i = 0; i < 4; ++i) add_word(word + i);
  }
  for (; word < words; ++word) {
    add_word(word);
    __builtin_prefetch(reinterpret_cast<const void*>(block.next), 0, 2);
    block.next += block.step;
  }
  const int64_t column = panel * kPanelColumns;
  const int last_lanes =
      static_cast<int>(lesser<int64_t>(matrix.outputs - column - (kVectors - 1) * kLanes, kLanes));
  RB_UNROLL for (int r = 0; r < kRows; ++r)
      finish_row<Dot, kVectors>(product, sums[r], rows[r], numbers[r], column, last_lanes);
}

template <class Dot, int kVectors, int kRows>
RB_INLINE void multiply_rows(const Product& product, Block& block, int64_t row) {
  for (; row + kRows <= product.count; row += kRows)
    multiply_tile<Dot, kRows, kVectors>(product, block, RowsFrom{row});
  if constexpr (kRows > 1) multiply_rows<Dot, kVectors, (kRows > 4 ? 4 : kRows - 1)>(product, block, row);
}

// A narrower panel takes more rows at a time, so that as many sums are under way.
template <class Dot, int kVectors = kPanelVectors>
void multiply_block(const Product& shared, Block block) {
  if constexpr (kVectors > 1) {
    if (shared.matrix.outputs - block.panel * kPanelColumns <= (kVectors - 1) * kLanes)
      return multiply_block<Dot, kVectors - 1>(shared, block);
  }
  Product product = shared;  // a copy that no store can alias
  if (block.first_word > 0)
    product.base = product.out, product.base_stride = product.out_stride, product.second_base = nullptr;
  product.relu &= block.first_word + block.words == Dot::words(product.matrix.depth);
  multiply_rows<Dot, kVectors, lesser(Dot::kTileRows * kPanelVectors / kVectors, 6)>(product, block, 0);
}

// One tile of rows spends so little time on a panel that setting up a block for each would show.
template <class Dot, int kRows = Dot::kTileRows>
void multiply_few(const Product& shared) {
  if constexpr (kRows > 1) {
    if (shared.count < kRows) return multiply_few<Dot, kRows - 1>(shared);
  }
  const Product product = shared;  // a copy that no store can alias
  const int64_t words = Dot::words(product.matrix.depth);
  for (int64_t i = 0; i < product.end_panel - product.first_panel; ++i) {
    const int64_t panel = product.backward ? product.end_panel - 1 - i : product.first_panel + i;
    const int64_t next = (panel + (product.backward ? -1 : 1)) * words * kWordBytes;
    Block block{panel, 0, words, reinterpret_cast<uintptr_t>(product.matrix.words) + next,
                lesser(kWordBytes, kCacheLine)};
    if (product.matrix.outputs - panel * kPanelColumns >= kPanelColumns) {
      multiply_tile<Dot, kRows, kPanelVectors>(product, block, RowsFrom{0});
    } else {
      multiply_block<Dot>(shared, block);
    }
  }
}

template <class Dot>
void multiply(const Product& product) {
  const int64_t words = Dot::words(product.matrix.depth), panels = product.end_panel - product.first_panel;
  if (product.count > 0 && product.count <= Dot::kTileRows && words <= Dot::kBlockWords)
    return multiply_few<Dot>(product);
  const int64_t blocks = (words + Dot::kBlockWords - 1) / Dot::kBlockWords,
                size = (words + blocks - 1) / blocks;
  const int64_t tiles = larger<int64_t>(product.count / Dot::kTileRows, 1);
  const int64_t step = lesser((kWordBytes + tiles - 1) / tiles, kCacheLine);
  const uintptr_t weights = reinterpret_cast<uintptr_t>(product.matrix.words);
  for (int64_t first = 0; first < words; first += size) {
    for (int64_t i = 0; i < panels; ++i) {
      const int64_t panel = product.backward ? product.end_panel - 1 - i : product.first_panel + i;
      const int64_t next = i + 1 == panels ? product.first_panel * words + first + size
                                           : (panel + (product.backward ? -1 : 1)) * words + first;
      multiply_block<Dot>(product,
                          {panel, first, lesser(size, words - first), weights + next * kWordBytes, step});
    }
  }
}

}  // namespace rb::RB_ISA
