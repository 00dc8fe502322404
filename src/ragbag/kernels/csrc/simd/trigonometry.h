// Sine, cosine and arctangent, as one sequence of operations on every ISA.
#pragma once

#include "simd/math.h"

namespace rb::RB_ISA {

// Up to here, three floats hold enough of pi to keep the relative error small near every zero.
constexpr float kMaxAngle = 0x1p16f;

// sin(x + kQuarterTurns * pi / 2), for |x| <= kMaxAngle.
template <int kQuarterTurns>
RB_INLINE F32 sine(F32 x) {
  // Adding this rounds to an integer, and leaves it in the low bits.
  const F32 rounder = splat(0x1.8p23f), rounded = fma(x, splat(0.63661977f), rounder),
            back = rounder - rounded;
  constexpr float kHalfPi[] = {0x1.921fb6p+0f, -0x1.777a5cp-25f, -0x1.ee59dap-50f};
  RB_UNROLL for (int i = 0; i < 3; ++i) x = fma(back, splat(kHalfPi[i]), x);
  const F32 square = x * x;
  F32 odd = fma(splat(1.0f / 362880), square, splat(-1.0f / 5040));
  odd = fma(fma(odd, square, splat(1.0f / 120)), square, splat(-1.0f / 6));
  F32 even = fma(splat(1.0f / 40320), square, splat(-1.0f / 720));
  even = fma(fma(even, square, splat(1.0f / 24)), square, splat(-0.5f));
  const I32 quadrant = bits_of(rounded) + splat_int(kQuarterTurns), zero = splat_int(0);
  const F32 size =
      select((quadrant & splat_int(1)) == zero, fma(odd * square, x, x), fma(even, square, splat(1)));
  return select((quadrant & splat_int(2)) == zero, size, size * splat(-1));
}

RB_INLINE F32 atan(F32 x) {
  // Turning back by a quarter or an eighth of a circle leaves an angle of at most a sixteenth.
  const F32 size = abs(x), one = splat(1);
  const Mask is_steep = size > splat(2.4142136f), is_turned = size > splat(0.41421356f);
  const F32 rest = select(is_steep, splat(-1), select(is_turned, size - one, size)) /
                   select(is_steep, size, select(is_turned, size + one, one));
  const F32 square = rest * rest;
  F32 series = splat(1.0f / 17);
  RB_UNROLL for (int n = 15; n > 1; n -= 2) series = fma(series, square, splat((n & 2 ? -1.0f : 1.0f) / n));
  const F32 angle = fma(series * square, rest, rest) +
                    select(is_steep, splat(1.57079633f), select(is_turned, splat(0.78539816f), splat(0)));
  return bits_as_float(bits_of(angle) | (bits_of(x) & bits_of(splat(-0.0f))));
}

}  // namespace rb::RB_ISA
