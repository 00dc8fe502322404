// IEEE half precision in portable code, with the bits that the hardware conversions give.
#pragma once

#include "base/types.h"

namespace rb {

RB_INLINE float half_to_float(uint16_t half) {
  const uint32_t sign = uint32_t{half & 0x8000u} << 16, magnitude = half & 0x7fffu;
  uint32_t bits = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000u : 0x38000000u);
  if (magnitude < 0x400) {
    const float subnormal = static_cast<float>(magnitude) * 0x1p-24f;
    bits = read_unaligned<uint32_t>(&subnormal);
  }
  bits |= sign;
  return read_unaligned<float>(&bits);
}

// Rounds ties to even, and overflows to infinity.
RB_INLINE uint16_t float_to_half(float value) {
  const uint32_t bits = read_unaligned<uint32_t>(&value);
  const uint32_t sign = (bits >> 16) & 0x8000u, magnitude = bits & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return static_cast<uint16_t>(sign | 0x7e00u);
  if (magnitude >= 0x477ff000u) return static_cast<uint16_t>(sign | 0x7c00u);
  if (magnitude < 0x38800000u) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this sum does the rounding.
    const float shifted = __builtin_fabsf(value) + 0.5f;
    return static_cast<uint16_t>(sign | (read_unaligned<uint32_t>(&shifted) - 0x3f000000u));
  }
  const uint32_t rounded = magnitude + 0xfffu + ((magnitude >> 13) & 1u);
  return static_cast<uint16_t>(sign | ((rounded - 0x38000000u) >> 13));
}

}  // namespace rb
