// The LSTM's float work: reading inputs, fp32 products, and the gates.
#include "lstm/tiles.h"
#include "simd/rows.h"

namespace rb::RB_ISA {
namespace {

bool read_row(const TableView& table, int64_t row, float limit, float* out) {
  decode_row(table, row, out);
  constexpr unsigned kAll = (1u << kLanes) - 1;
  unsigned within = kAll;
  int64_t i = 0;
  for (; i + kLanes <= table.dim; i += kLanes) within &= mask_bits(splat(limit) >= abs(load(out + i)));
  if (i < table.dim) within &= mask_bits(splat(limit) >= abs(load_first(out + i, int(table.dim - i))));
  if (RB_UNLIKELY(within != kAll)) __builtin_memset(out, 0, 4 * table.dim);
  return within == kAll;
}

struct FloatDot {
  static constexpr int kTileRows = kLanes == 16 || kLanes == 4 ? 4 : 3;
  using Sum = F32;
  using Inputs = F32;

  static RB_INLINE int64_t words(int64_t depth) { return depth; }
  static RB_INLINE F32 start(const int32_t*) { return splat(0); }
  static RB_INLINE F32 inputs(const int32_t* word, int64_t) { return splat(read_unaligned<float>(word)); }
  static RB_INLINE F32 weights(const int32_t* words) { return load(words); }
  static RB_INLINE F32 add(F32 sum, F32 weights, F32 inputs) { return fma(weights, inputs, sum); }
  static RB_INLINE F32 finish(F32 sum, const int32_t*, const MatrixView&, int64_t, F32 base) {
    return base + sum;
  }
};

constexpr float kLog2E = 1.44269504f;

// 2^(x * rate) = power * (1 + rest * slope). The power's exponent must be in [-127, 128]; at the two ends it
// is zero and infinity.
struct Exponential {
  F32 power, rest, slope;

  RB_INLINE Exponential(F32 x, float rate) {
    // Adding this rounds to an integer, and leaves a float's biased exponent in the low bits.
    const F32 rounder = splat(0x1.8p23f + 127);
    const F32 rounded = fma(x, splat(rate), rounder);
    power = bits_as_float(shift_left<23>(bits_of(rounded)));
    rest = fma(x, splat(rate), rounder - rounded);
    // The minimax fit of (2^r - 1) / r on [-1/2, 1/2], with a relative error of 1.1e-8.
    slope = fma(splat(1.5403511e-4f), rest, splat(1.3390735e-3f));
    slope = fma(slope, rest, splat(9.618238e-3f));
    slope = fma(slope, rest, splat(5.5503573e-2f));
    slope = fma(slope, rest, splat(0.24022649f));
    slope = fma(slope, rest, splat(0.6931472f));
  }
};

RB_INLINE F32 clamp(F32 x, float low, float high) { return min(max(x, splat(low)), splat(high)); }

// 1 / sigmoid(x), which is infinite for a gate that is shut.
RB_INLINE F32 inverse_sigmoid(F32 x) {
  const Exponential e(clamp(x, -88.7f, 30), -kLog2E);
  return fma(fma(e.rest, e.slope, splat(1)), e.power, splat(1));
}

// tanh(x) / divisor. Going through exp(2x) - 1 keeps the relative error small near zero too.
RB_INLINE F32 tanh_over(F32 x, F32 divisor) {
  const Exponential e(clamp(x, -10, 10), 2 * kLog2E);
  const F32 growth = fma(e.rest * e.slope, e.power, e.power - splat(1));
  return growth / ((growth + splat(2)) * divisor);
}

// Three loops, because one would be a chain too long for the CPU to overlap with its next turn.
void update_cell(float* gates, int64_t units, float* c, float* h) {
  float *input = gates, *forget = gates + units, *cell = gates + 2 * units, *output = gates + 3 * units;
  for (int64_t i = 0; i < units; i += kLanes) {
    const F32 entering = inverse_sigmoid(load(input + i)), showing = inverse_sigmoid(load(output + i));
    const F32 kept = load(c + i) / inverse_sigmoid(load(forget + i));
    store(input + i, entering);
    store(output + i, showing);
    store(c + i, kept);
  }
  for (int64_t i = 0; i < units; i += kLanes)
    store(c + i, load(c + i) + tanh_over(load(cell + i), load(input + i)));
  for (int64_t i = 0; i < units; i += kLanes) store(h + i, tanh_over(load(c + i), load(output + i)));
}

}  // namespace

extern const LstmFloatKernels lstm_float_kernels = {kLanes, read_row, multiply<FloatDot>, update_cell};

}  // namespace rb::RB_ISA
