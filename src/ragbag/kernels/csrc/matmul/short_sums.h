// A faster exact int8 product for AVX2 without VNNI, for the rows that allow it.
//
// The usual kernel widens every pair of products to 32 bits, which takes half of its multiplications. This
// one first adds four words' pairs in 16 bits. By Cauchy and Schwarz, those eight products cannot overflow if
// the norm of their activations times the largest norm of their weights is at most 32,767. Rows that meet
// this in every group come here, and the rest take the usual kernel, so the bits are the same either way.
#pragma once

#include "matmul/dots.h"
#include "matmul/tiles.h"

namespace rb::RB_ISA::short_sums {

constexpr int kTileRows = 3, kTileVectors = 2;
constexpr int64_t kMaxRows = 384;

// Fills the plane after a row's codes. A group's first word cancels the offset of the unsigned weights, and
// its other words hold its two squared norms.
RB_INLINE void measure_groups(int32_t* codes, int64_t depth) {
  for (int64_t word = 0; word < code_words(depth); word += kLanes) {
    const __m256i bytes = load_int(codes + word).raw, sizes = _mm256_abs_epi8(bytes);
    __m256i offsets = _mm256_maddubs_epi16(_mm256_set1_epi8(-128), bytes),
            norms = _mm256_maddubs_epi16(sizes, sizes);
    offsets = _mm256_add_epi16(offsets, _mm256_shuffle_epi32(offsets, 0x4e));
    offsets = _mm256_add_epi16(offsets, _mm256_shuffle_epi32(offsets, 0xb1));
    norms = _mm256_adds_epu16(norms, _mm256_shuffle_epi32(norms, 0x4e));
    norms = _mm256_adds_epu16(norms, _mm256_shuffle_epi32(norms, 0xb1));
    const __m256i cancelling = _mm256_sub_epi16(_mm256_setzero_si256(), offsets);
    store(codes + plane_words(depth) + word, I32{_mm256_blend_epi32(norms, cancelling, 0x11)});
  }
}

RB_INLINE bool allows(const int32_t* row, const MatrixView& matrix) {
  if (!row[offsetof(CodedRow, has_norms) / 4]) return false;
  const int32_t* norms = row + kMaxLanes + plane_words(matrix.depth);
  I32 excess = splat_int(0);
  for (int64_t word = 0; word < code_words(matrix.depth); word += kLanes)
    excess =
        excess | I32{_mm256_subs_epu16(load_int(norms + word).raw, load_int(matrix.norm_limits + word).raw)};
  return _mm256_testz_si256(excess.raw, excess.raw);
}

template <class Dot>
RB_INLINE void multiply_tile(const Product& product, Block& block, int64_t first_vector,
                             const int16_t* row_numbers) {
  const MatrixView& matrix = product.matrix;
  const int64_t plane = plane_words(matrix.depth);
  const int32_t* rows[kTileRows];
  I32 sums[kTileRows][kTileVectors];
  RB_UNROLL for (int r = 0; r < kTileRows; ++r) {
    rows[r] = static_cast<const int32_t*>(product.rows) + row_numbers[r] * product.row_stride;
    RB_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = splat_int(0);
  }
  const int32_t* packed = matrix.words + block.panel * block.words * kPanelColumns + first_vector * kLanes;
  // In memory, since every register is taken.
  alignas(32) static constexpr int16_t kOnes[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  for (int64_t word = kMaxLanes; word < kMaxLanes + block.words; word += kGroupWords) {
    I32 shorts[kTileRows][kTileVectors];
    RB_UNROLL for (int i = 0; i < kGroupWords; ++i, packed += kPanelColumns) {
      I32 weights[kTileVectors];
      RB_UNROLL for (int v = 0; v < kTileVectors; ++v) weights[v] = pinned(load_int(packed + v * kLanes));
      RB_UNROLL for (int r = 0; r < kTileRows; ++r) {
        const I32 inputs = splat_word(rows[r] + word + i);
        RB_UNROLL for (int v = 0; v < kTileVectors; ++v) {
          const I32 before = i ? shorts[r][v] : splat_word(rows[r] + word + plane);
          shorts[r][v] =
              pinned(I32{_mm256_add_epi16(before.raw, _mm256_maddubs_epi16(weights[v].raw, inputs.raw))});
        }
      }
    }
    const I32 ones = pinned(load_int(kOnes));
    RB_UNROLL for (int r = 0; r < kTileRows; ++r) {
      RB_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] =
          pinned(sums[r][v] + I32{_mm256_madd_epi16(shorts[r][v].raw, ones.raw)});
    }
    __builtin_prefetch(reinterpret_cast<const void*>(block.next), 0, 2);
    block.next += block.step;
  }
  const int64_t column = block.panel * kPanelColumns + first_vector * kLanes;
  RB_UNROLL for (int r = 0; r < kTileRows; ++r)
      finish_row<Dot, kTileVectors>(product, sums[r], rows[r], row_numbers[r], column, kLanes);
}

// Every panel of the product must be whole.
template <class Dot>
void multiply_some(const Product& shared) {
  const Product product = shared;  // a copy that no store can alias
  // The rows that come here, then the others.
  int16_t order[kMaxRows];
  int64_t count = 0, others = product.count;
  for (int64_t row = 0; row < product.count; ++row) {
    const bool fits =
        allows(static_cast<const int32_t*>(product.rows) + row * product.row_stride, product.matrix);
    order[fits ? count++ : --others] = static_cast<int16_t>(row);
  }
  count -= count % kTileRows;
  if (count == 0 || 4 * count < product.count) return rb::RB_ISA::multiply<Dot>(product);
  constexpr int64_t kHalves = kPanelVectors / kTileVectors;
  const int64_t words = code_words(product.matrix.depth), turns = count / kTileRows * kHalves;
  const int64_t step = lesser((kGroupWords * kWordBytes + turns - 1) / turns, kCacheLine);
  for (int64_t i = 0; i < product.end_panel - product.first_panel; ++i) {
    const int64_t panel = product.backward ? product.end_panel - 1 - i : product.first_panel + i;
    const int64_t next = (panel + (product.backward ? -1 : 1)) * words;
    Block block{panel, 0, words, reinterpret_cast<uintptr_t>(product.matrix.words) + next * kWordBytes, step};
    int64_t first = 0;
    for (; first < count; first += kTileRows) {
      for (int64_t half = 0; half < kHalves; ++half)
        multiply_tile<Dot>(product, block, half * kTileVectors, order + first);
    }
    block.step = 0;
    for (; first + 2 <= product.count; first += 2)
      rb::RB_ISA::multiply_tile<Dot, 2, kPanelVectors>(product, block, order + first);
    if (first < product.count)
      rb::RB_ISA::multiply_tile<Dot, 1, kPanelVectors>(product, block, order + first);
  }
}

template <class Dot>
void multiply(const Product& product) {
  if (!product.matrix.norm_limits || product.count < kTileRows) return rb::RB_ISA::multiply<Dot>(product);
  Product whole = product, rest = product;
  whole.end_panel = rest.first_panel =
      larger(lesser(product.end_panel, product.matrix.outputs / kPanelColumns), product.first_panel);
  for (int64_t first = 0; first < product.count; first += kMaxRows) {
    whole.rows = static_cast<const int32_t*>(product.rows) + first * product.row_stride;
    whole.base = product.base + first * product.base_stride;
    if (product.second_base) whole.second_base = product.second_base + first * product.second_base_stride;
    whole.out = product.out + first * product.out_stride;
    whole.count = lesser(kMaxRows, product.count - first);
    multiply_some<Dot>(whole);
  }
  rb::RB_ISA::multiply<Dot>(rest);
}

}  // namespace rb::RB_ISA::short_sums
