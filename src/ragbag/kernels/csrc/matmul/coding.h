// Quantizes rows of activations, each on a grid of its own.
//
// Short rows would spend most of their time on choosing a grid, so several rows choose theirs at once, each
// in its own lane.
#pragma once

#include "matmul/dots.h"
#include "matmul/kernels.h"

namespace rb::RB_ISA::coding {

// The zero point and each code are rounded, which can take a code to 127 and a pair to 128, and no further.
constexpr float kReachInSteps = 126;
// A subnormal with bits enough that its own rounding stays inside that margin.
constexpr float kSmallestStep = 0x1p-140f;
// The reciprocal of a smaller step could overflow, so that step and its row are first multiplied by kBoost.
constexpr float kTinyStep = 0x1p-120f, kBoost = 0x1p32f;
// Adding this rounds to an integer, which is left in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4b400000;

struct Rows {
  const float* values;
  int64_t stride, depth;
  int32_t* coded;
  int64_t coded_stride;
};

// The four inputs of each of kLanes words.
struct Quad {
  F32 part[4];
};

// Calls visit(row, word, quad) along the rows. Lanes past their end hold zero, which every grid includes.
template <int kRows, class Visit>
RB_INLINE void for_each_quad(const Rows& rows, const Visit& visit) {
  const int64_t words = code_words(rows.depth);
  int64_t word = 0;
  for (; 3 * words + word + kLanes <= rows.depth; word += kLanes) {
    RB_UNROLL for (int r = 0; r < kRows; ++r) {
      const float* at = rows.values + r * rows.stride + word;
      visit(r, word, Quad{{load(at), load(at + words), load(at + 2 * words), load(at + 3 * words)}});
    }
  }
  for (; word < words; word += kLanes) {
    int counts[4];
    RB_UNROLL for (int i = 0; i < 4; ++i) counts[i] = static_cast<int>(
        larger<int64_t>(lesser<int64_t>(lesser(words, rows.depth - i * words) - word, kLanes), 0));
    RB_UNROLL for (int r = 0; r < kRows; ++r) {
      const float* at = rows.values + r * rows.stride + word;
      Quad quad;
      // Only AVX-512 can load no lanes at all, which saves the branch.
      RB_UNROLL for (int i = 0; i < 4; ++i) quad.part[i] =
          kLanes == 16 || counts[i] ? load_first(at + i * words, counts[i]) : splat(0);
      visit(r, word, quad);
    }
  }
}

struct Range {
  F32 low = splat(0), high = splat(0);

  RB_INLINE void include(F32 a, F32 b) {
    low = min(min(a, b), low);
    high = max(max(a, b), high);
  }
};

// Lane r is row r's.
struct Grids {
  F32 step, rate;
  F32 zero;  // plus kRounder
};

template <bool kReduce, int kRows>
RB_INLINE Grids choose_grids(const Rows& rows) {
  struct Seen {
    Range values, pairs;
    F32 poison = splat(0);  // becomes NaN if a value is not finite
  } seen[kRows];
  for_each_quad<kRows>(rows, [&](int r, int64_t, const Quad& quad) __attribute__((always_inline)) {
    Seen& row = seen[r];
    const F32 first = quad.part[0] + quad.part[1], second = quad.part[2] + quad.part[3];
    row.values.include(quad.part[0], quad.part[1]);
    row.values.include(quad.part[2], quad.part[3]);
    if constexpr (kReduce) row.pairs.include(first, second);
    row.poison = fma(first + second, splat(0), row.poison);
  });
  const auto lower = [](F32 a, F32 b) { return min(a, b); };
  const auto higher = [](F32 a, F32 b) { return max(a, b); };
  const F32 zero = splat(0), low = fold_each<kRows>([&](int r) { return seen[r].values.low; }, lower);
  // An infinity survives the fold, where a NaN might not.
  const F32 high = fold_each<kRows>(
      [&](int r) { return select(seen[r].poison >= zero, seen[r].values.high, splat(__builtin_inff())); },
      higher);
  F32 middle = (high + low) * splat(0.5f), reach = zero;
  if constexpr (kReduce) {
    const F32 low_pair = fold_each<kRows>([&](int r) { return seen[r].pairs.low; }, lower),
              high_pair = fold_each<kRows>([&](int r) { return seen[r].pairs.high; }, higher);
    middle = (high_pair + low_pair) * splat(0.25f);
    reach = max(high_pair - (middle + middle), (middle + middle) - low_pair);
  }
  reach = max(reach, max(high - middle, middle - low));
  const Mask is_finite = zero >= fma(reach, zero, high * zero);
  // For a row of zeros it is 1, because subnormal results are slow on some CPUs.
  const F32 step = select(high > low, max(reach * splat(1 / kReachInSteps), splat(kSmallestStep)), splat(1));
  const F32 boost = select(splat(kTinyStep) > step, splat(kBoost), splat(1)),
            rate = splat(1) / (step * boost);
  return {select(is_finite, step, splat(__builtin_nanf(""))), select(is_finite, rate, zero),
          select(is_finite, fma((zero - middle) * boost, rate, splat(kRounder)), splat(kRounder))};
}

template <bool kWide, int kRows>
RB_INLINE void code_rows(const Rows& rows, const Grids& grids) {
  float steps[kLanes], rates[kLanes], zeros[kLanes];
  store(steps, grids.step), store(rates, grids.rate), store(zeros, grids.zero);
  const unsigned tiny_rows = mask_bits(splat(kTinyStep) > grids.step);
  const int64_t words = code_words(rows.depth), plane = plane_words(rows.depth);
  I32 totals[kRows];
  RB_UNROLL for (int r = 0; r < kRows; ++r) totals[r] = splat_int(0);
  for_each_quad<kRows>(rows, [&](int r, int64_t word, Quad quad) __attribute__((always_inline)) {
    if (RB_UNLIKELY(tiny_rows >> r & 1)) {
      RB_UNROLL for (int i = 0; i < 4; ++i) quad.part[i] = quad.part[i] * splat(kBoost);
    }
    I32 codes[4];
    RB_UNROLL for (int i = 0; i < 4; ++i) codes[i] =
        bits_of(fma(quad.part[i], splat(rates[r]), splat(zeros[r])));
    totals[r] = totals[r] + ((codes[0] + codes[1]) + (codes[2] + codes[3]));
    const I32 low_half = splat_int(0xffff), low_bytes = splat_int(0x00ff00ff);
    const I32 even = (codes[0] & low_half) | shift_left<16>(codes[2]),
              odd = (codes[1] & low_half) | shift_left<16>(codes[3]);
    int32_t* out = rows.coded + r * rows.coded_stride + kMaxLanes + word;
    if constexpr (kWide) {
      store(out, even);
      store(out + plane, odd);
    } else {
      store(out, (even & low_bytes) | shift_left<8>(odd & low_bytes));
    }
  });
  uint32_t sums[kLanes];
  store(sums, fold_each<kRows>([&](int r) { return bits_as_float(totals[r]); },
                               [](F32 a, F32 b) { return bits_as_float(bits_of(a) + bits_of(b)); }));
  // Every lane added the rounder's bits, and those past the last word the zero point too. All of this wraps.
  const uint32_t lanes = 4 * round_up(words, kLanes), spare = lanes - 4 * words;
  for (int r = 0; r < kRows; ++r) {
    const float zero = zeros[r] - kRounder;
    const uint32_t code_sum = sums[r] - lanes * kRounderBits - spare * static_cast<int32_t>(zero);
    int32_t* header = rows.coded + r * rows.coded_stride;
    write_unaligned(header + offsetof(CodedRow, step) / 4, steps[r]);
    write_unaligned(header + offsetof(CodedRow, shift) / 4, 0 - zero);
    header[offsetof(CodedRow, start) / 4] = static_cast<int32_t>(0 - kWeightOffset * code_sum);
  }
}

template <bool kReduce, bool kWide, int kRows = lesser(kLanes, 4)>
RB_INLINE void quantize_rows(Rows rows, int64_t count) {
  for (; count >= kRows; count -= kRows) {
    code_rows<kWide, kRows>(rows, choose_grids<kReduce, kRows>(rows));
    rows.values += kRows * rows.stride, rows.coded += kRows * rows.coded_stride;
  }
  if constexpr (kRows > 1) quantize_rows<kReduce, kWide, 1>(rows, count);
}

template <bool kReduce, bool kWide>
void quantize(const MatrixView& matrix, const float* rows, int64_t stride, int64_t count, void* out,
              int64_t out_stride) {
  quantize_rows<kReduce, kWide>({rows, stride, matrix.depth, static_cast<int32_t*>(out), out_stride}, count);
}

}  // namespace rb::RB_ISA::coding
