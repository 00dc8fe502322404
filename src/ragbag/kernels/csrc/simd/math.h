// Functions that are one sequence of operations on every ISA, unlike libm's. Each keeps a NaN.
#pragma once

#include "simd/vec.h"

namespace rb::RB_ISA {

constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");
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

RB_INLINE F32 clamp(F32 x, float low, float high) { return min(splat(high), max(splat(low), x)); }

// 1 / sigmoid(x), which is infinite for a gate that is shut. To apply a gate, divide by this.
RB_INLINE F32 gate_divisor(F32 x) {
  const Exponential e(clamp(x, -88.7f, 30), -kLog2E);
  return fma(fma(e.rest, e.slope, splat(1)), e.power, splat(1));
}

// tanh(x) / divisor. Going through exp(2x) - 1 keeps the relative error small near zero too.
RB_INLINE F32 tanh_over(F32 x, F32 divisor) {
  const Exponential e(clamp(x, -10, 10), 2 * kLog2E);
  const F32 growth = fma(e.rest * e.slope, e.power, e.power - splat(1));
  return growth / ((growth + splat(2)) * divisor);
}

RB_INLINE F32 sigmoid(F32 x) { return splat(1) / gate_divisor(x); }
RB_INLINE F32 tanh(F32 x) { return tanh_over(x, splat(1)); }

// For x <= 0. What would be subnormal, which is slow on some CPUs, is zero.
RB_INLINE F32 exp_of_negative(F32 x) {
  const Exponential e(select(splat(-87) > x, splat(-88), x), kLog2E);
  return fma(e.rest, e.slope, splat(1)) * e.power;
}

RB_INLINE F32 exp(F32 x) {
  // Near either end of the range the power of two does not fit a float, so part of it is applied afterwards.
  const F32 shift = select(x > splat(64), splat(32), select(splat(-64) > x, splat(-32), splat(0)));
  const F32 factor =
      select(x > splat(64), splat(7.8962960e13f), select(splat(-64) > x, splat(1.26641655e-14f), splat(1)));
  const Exponential e(clamp(x, -110, 100) - shift, kLog2E);
  return fma(e.rest, e.slope, splat(1)) * e.power * factor;
}

RB_INLINE F32 expm1(F32 x) {
  const Exponential e(clamp(x, -20, 20), kLog2E);
  return select(x > splat(20), exp(x), fma(e.rest * e.slope, e.power, e.power - splat(1)));
}

RB_INLINE F32 log(F32 x) {
  const Mask is_tiny = splat(0x1p-100f) > x;
  // x = 2^exponent * m, with m from the root of 1/2 to that of 2.
  const I32 root_of_half = splat_int(0x3f3504f3);
  const I32 shifted =
      bits_of(select(is_tiny, x * splat(0x1p30f), x)) + (splat_int(0x3f800000) - root_of_half);
  const F32 exponent = to_float(shift_right<23>(shifted)) - select(is_tiny, splat(157), splat(127));
  const F32 m = bits_as_float((shifted & splat_int(0x007fffff)) + root_of_half);
  // log(m) = 2 atanh(s).
  const F32 s = (m - splat(1)) / (m + splat(1)), square = s * s;
  F32 series = fma(splat(2.0f / 9), square, splat(2.0f / 7));
  series = fma(fma(series, square, splat(2.0f / 5)), square, splat(2.0f / 3));
  const F32 result = fma(exponent, splat(0.69314718f), fma(series * square, s, s + s));
  const F32 otherwise = select(x >= splat(0), splat(-kInfinity), splat(kNan));
  return select(x >= splat(kInfinity), x, select(x > splat(0), result, otherwise));
}

// The ratio undoes the rounding of 1 + x.
RB_INLINE F32 log1p(F32 x) {
  const F32 sum = x + splat(1), rounded = sum - splat(1);
  return select(abs(rounded) > splat(0), log(sum) * select(x > splat(1e30f), splat(1), x / rounded), x);
}

// A minimax fit of erf(x) / x as a ratio of polynomials in x squared. Past the clamp, erf rounds to 1.
RB_INLINE F32 erf(F32 x) {
  x = clamp(x, -4, 4);
  const F32 square = x * x;
  constexpr float kAbove[] = {2.05008345e-6f, 2.84883915e-4f, 3.76565817e-3f,
                              5.27488503e-2f, 0.190407392f,   1.12837915f};
  constexpr float kBelow[] = {3.80917379e-5f, 1.16254601e-3f, 1.49692986e-2f, 0.114109499f, 0.502076898f, 1};
  F32 above = splat(kAbove[0]), below = splat(kBelow[0]);
  RB_UNROLL for (int i = 1; i < 6; ++i) {
    above = fma(above, square, splat(kAbove[i]));
    below = fma(below, square, splat(kBelow[i]));
  }
  return clamp(x * above / below, -1, 1);
}

}  // namespace rb::RB_ISA
