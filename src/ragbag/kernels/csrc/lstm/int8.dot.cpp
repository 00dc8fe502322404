// Quantizes rows of activations, each on a grid of its own, and multiplies them by int8 weights.
#include "lstm/dots.h"
#include "lstm/tiles.h"

namespace rb::RB_ISA {
namespace {

// The zero point and each code are rounded, which can take a code to 127 and a pair to 128, and no further.
constexpr float kReachInSteps = 126;
// A subnormal with bits enough that its own rounding stays inside that margin.
constexpr float kSmallestStep = 0x1p-140f;

// The four inputs of each of kLanes words.
struct Quad {
  F32 part[4];
};

// Calls visit(word, quad) along a row. Lanes past its end hold zero, which every grid includes.
template <class Visit>
RB_INLINE void for_each_quad(const float* row, int64_t depth, const Visit& visit) {
  const int64_t words = code_words(depth);
  int64_t word = 0;
  for (; 3 * words + word + kLanes <= depth; word += kLanes) {
    const float* at = row + word;
    visit(word, Quad{{load(at), load(at + words), load(at + 2 * words), load(at + 3 * words)}});
  }
  for (; word < words; word += kLanes) {
    Quad quad;
    RB_UNROLL for (int i = 0; i < 4; ++i) {
      const int64_t first = i * words + word;
      const int n = static_cast<int>(lesser<int64_t>(lesser(words - word, depth - first), kLanes));
      quad.part[i] = n > 0 ? load_first(row + first, n) : splat(0);
    }
    visit(word, quad);
  }
}

template <class Lane, class Vector, class Combine>
RB_INLINE Lane fold_lanes(Vector vector, const Combine& combine) {
  Lane lanes[kLanes];
  store(lanes, vector);
  RB_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    RB_UNROLL for (int i = 0; i < half; ++i) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

struct Range {
  F32 low = splat(0), high = splat(0);

  RB_INLINE void include(F32 a, F32 b) {
    low = min(min(a, b), low);
    high = max(max(a, b), high);
  }
  RB_INLINE float lowest() const {
    return fold_lanes<float>(low, [](float a, float b) { return lesser(a, b); });
  }
  RB_INLINE float highest() const {
    return fold_lanes<float>(high, [](float a, float b) { return larger(a, b); });
  }
};

struct Grid {
  float step;
  int32_t zero;
};

template <bool kReduce>
RB_INLINE Grid choose_grid(const float* row, int64_t depth) {
  Range values, pairs;
  for_each_quad(row, depth, [&](int64_t, const Quad& quad) {
    values.include(quad.part[0], quad.part[1]);
    values.include(quad.part[2], quad.part[3]);
    if constexpr (kReduce) pairs.include(quad.part[0] + quad.part[1], quad.part[2] + quad.part[3]);
  });
  const float low = values.lowest(), high = values.highest();
  // Not subnormal, which is slow on some CPUs, for so common a row.
  if (low == high) return {1, 0};
  float middle = (high + low) * 0.5f, reach = 0;
  if constexpr (kReduce) {
    const float low_pair = pairs.lowest(), high_pair = pairs.highest();
    middle = (high_pair + low_pair) * 0.25f;
    reach = larger(high_pair - 2 * middle, 2 * middle - low_pair);
  }
  reach = larger(reach, larger(high - middle, middle - low));
  const float step = larger(reach * (1 / kReachInSteps), kSmallestStep);
  int32_t zero[kLanes];
  store(zero, round_to_int(splat(-middle / step)));
  return {step, zero[0]};
}

template <bool kReduce, bool kWide>
void quantize(const float* rows, int64_t stride, int64_t count, int64_t depth, void* out) {
  for (int64_t r = 0; r < count; ++r) {
    const float* row = rows + r * stride;
    int32_t* header = static_cast<int32_t*>(out) + r * coded_row_words(depth);
    int32_t* words = header + kMaxLanes;
    const Grid grid = choose_grid<kReduce>(row, depth);
    I32 steps = splat_int(0);
    for_each_quad(row, depth, [&](int64_t word, const Quad& quad) {
      I32 codes[4];
      RB_UNROLL for (int i = 0; i < 4; ++i) {
        const I32 rounded = round_to_int(quad.part[i] / splat(grid.step));
        steps = steps + rounded;
        codes[i] = (rounded + splat_int(grid.zero)) & splat_int(kWide ? 0xffff : 0xff);
      }
      const I32 even = codes[0] | shift_left<16>(codes[2]), odd = codes[1] | shift_left<16>(codes[3]);
      if constexpr (kWide) store(words + plane_words(depth) + word, odd);
      store(words + word, kWide ? even : even | shift_left<8>(odd));
    });
    const int64_t code_sum = fold_lanes<int32_t>(steps, [](int32_t a, int32_t b) { return a + b; }) +
                             4 * code_words(depth) * grid.zero;
    write_unaligned(header + offsetof(CodedRow, step) / 4, grid.step);
    write_unaligned(header + offsetof(CodedRow, shift) / 4, static_cast<float>(-grid.zero));
    header[offsetof(CodedRow, start) / 4] = static_cast<int32_t>(-kWeightOffset * code_sum);
  }
}

// With unsigned weights a sum may wrap on the way. It ends at the signed one, which fits.
template <class Dot>
struct Coded : Dot {
  using Sum = I32;

  static RB_INLINE int64_t words(int64_t depth) { return code_words(depth); }
  static RB_INLINE I32 start(const int32_t* row) { return splat_int(row[offsetof(CodedRow, start) / 4]); }
  static RB_INLINE auto inputs(const int32_t* word, int64_t depth) {
    return Dot::inputs(word + kMaxLanes, plane_words(depth));
  }
  static RB_INLINE F32 finish(I32 sum, const int32_t* row, const MatrixView& matrix, int64_t column,
                              F32 base) {
    const F32 step = splat(read_unaligned<float>(row + offsetof(CodedRow, step) / 4));
    const F32 shift = splat(read_unaligned<float>(row + offsetof(CodedRow, shift) / 4));
    const F32 centred = fma(shift, load(matrix.sums + column), to_float(sum));
    return fma(centred * load(matrix.scales + column), step, base);
  }
};

}  // namespace

extern const LstmDotKernels lstm_dot_kernels = {
    kWeightOffset,
    {quantize<true, ReducedDot::kWide>, multiply<Coded<ReducedDot>>},
    {quantize<false, FullDot::kWide>, multiply<Coded<FullDot>>},
};

}  // namespace rb::RB_ISA
