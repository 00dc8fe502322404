// Four lanes. vec_scalar.h says what each operation does.
#pragma once

#include <arm_neon.h>

#include "base/types.h"

namespace rb::RB_ISA {

constexpr int kLanes = 4;

struct F32 {
  float32x4_t raw;
};
struct I32 {
  int32x4_t raw;
};
struct Mask {
  uint32x4_t raw;
};

RB_INLINE F32 splat(float x) { return {vdupq_n_f32(x)}; }
RB_INLINE F32 load(const void* p) { return {vreinterpretq_f32_u8(vld1q_u8(static_cast<const uint8_t*>(p)))}; }
RB_INLINE void store(void* p, F32 a) { vst1q_u8(static_cast<uint8_t*>(p), vreinterpretq_u8_f32(a.raw)); }
RB_INLINE F32 load_first(const void* p, int n) {
  if (n == kLanes) return load(p);
  const char* from = static_cast<const char*>(p);
  return {float32x4_t{read_unaligned<float>(from), n > 1 ? read_unaligned<float>(from + 4) : 0.0f,
                      n > 2 ? read_unaligned<float>(from + 8) : 0.0f, 0.0f}};
}
RB_INLINE void store_first(void* p, F32 a, int n) {
  if (n == kLanes) return store(p, a);
  char* to = static_cast<char*>(p);
  write_unaligned(to, vgetq_lane_f32(a.raw, 0));
  if (n > 1) write_unaligned(to + 4, vgetq_lane_f32(a.raw, 1));
  if (n > 2) write_unaligned(to + 8, vgetq_lane_f32(a.raw, 2));
}

RB_INLINE Mask operator>(F32 a, F32 b) { return {vcgtq_f32(a.raw, b.raw)}; }
RB_INLINE Mask operator>=(F32 a, F32 b) { return {vcgeq_f32(a.raw, b.raw)}; }
RB_INLINE Mask operator==(I32 a, I32 b) { return {vceqq_s32(a.raw, b.raw)}; }
RB_INLINE F32 select(Mask m, F32 yes, F32 no) { return {vbslq_f32(m.raw, yes.raw, no.raw)}; }
RB_INLINE unsigned mask_bits(Mask m) { return vaddvq_u32(vandq_u32(m.raw, uint32x4_t{1, 2, 4, 8})); }

RB_INLINE F32 operator+(F32 a, F32 b) { return {vaddq_f32(a.raw, b.raw)}; }
RB_INLINE F32 operator-(F32 a, F32 b) { return {vsubq_f32(a.raw, b.raw)}; }
RB_INLINE F32 operator*(F32 a, F32 b) { return {vmulq_f32(a.raw, b.raw)}; }
RB_INLINE F32 operator/(F32 a, F32 b) { return {vdivq_f32(a.raw, b.raw)}; }
RB_INLINE F32 fma(F32 a, F32 b, F32 c) { return {vfmaq_f32(c.raw, a.raw, b.raw)}; }
RB_INLINE F32 sqrt(F32 a) { return {vsqrtq_f32(a.raw)}; }
RB_INLINE F32 abs(F32 a) { return {vabsq_f32(a.raw)}; }
// Not vmaxq and vminq, which order zeros and NaNs differently from x86.
RB_INLINE F32 max(F32 a, F32 b) { return select(a > b, a, b); }
RB_INLINE F32 min(F32 a, F32 b) { return select(b > a, a, b); }

template <int kDistance>
RB_INLINE F32 swap_lanes(F32 a) {
  return {kDistance == 2 ? vextq_f32(a.raw, a.raw, 2) : vrev64q_f32(a.raw)};
}
RB_INLINE float first_lane(F32 a) { return vgetq_lane_f32(a.raw, 0); }

RB_INLINE uint32x4_t unsigned_lanes(I32 a) { return vreinterpretq_u32_s32(a.raw); }
RB_INLINE I32 signed_lanes(uint32x4_t a) { return {vreinterpretq_s32_u32(a)}; }

RB_INLINE I32 splat_int(int32_t x) { return {vdupq_n_s32(x)}; }
RB_INLINE I32 load_int(const void* p) { return {vreinterpretq_s32_f32(load(p).raw)}; }
RB_INLINE void store(void* p, I32 a) { store(p, F32{vreinterpretq_f32_s32(a.raw)}); }
RB_INLINE I32 operator+(I32 a, I32 b) {
  return signed_lanes(vaddq_u32(unsigned_lanes(a), unsigned_lanes(b)));
}
RB_INLINE I32 operator-(I32 a, I32 b) {
  return signed_lanes(vsubq_u32(unsigned_lanes(a), unsigned_lanes(b)));
}
RB_INLINE I32 operator&(I32 a, I32 b) { return {vandq_s32(a.raw, b.raw)}; }
RB_INLINE I32 operator|(I32 a, I32 b) { return {vorrq_s32(a.raw, b.raw)}; }
template <int kBits>
RB_INLINE I32 shift_left(I32 a) {
  return signed_lanes(vshlq_n_u32(unsigned_lanes(a), kBits));
}
template <int kBits>
RB_INLINE I32 shift_right(I32 a) {
  return signed_lanes(vshrq_n_u32(unsigned_lanes(a), kBits));
}

RB_INLINE F32 to_float(I32 a) { return {vcvtq_f32_s32(a.raw)}; }
RB_INLINE I32 round_to_int(F32 a) { return {vcvtnq_s32_f32(a.raw)}; }
RB_INLINE F32 bits_as_float(I32 a) { return {vreinterpretq_f32_s32(a.raw)}; }
RB_INLINE I32 bits_of(F32 a) { return {vreinterpretq_s32_f32(a.raw)}; }

RB_INLINE F32 splat_half(const void* p) {
  return {vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(read_unaligned<uint16_t>(p))))};
}
RB_INLINE F32 load_halves(const void* p) {
  return {vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const uint8_t*>(p))))};
}
RB_INLINE F32 load_last_floats(const uint8_t* p, int n) { return load_first(p, n); }
RB_INLINE F32 load_last_halves(const uint8_t* p, int n) {
  if (n == kLanes) return load_halves(p);
  uint64_t halves = read_unaligned<uint16_t>(p);
  if (n > 1) halves |= uint64_t{read_unaligned<uint16_t>(p + 2)} << 16;
  if (n > 2) halves |= uint64_t{read_unaligned<uint16_t>(p + 4)} << 32;
  return load_halves(&halves);
}
RB_INLINE void store_halves(void* p, F32 a) {
  vst1_u8(static_cast<uint8_t*>(p), vreinterpret_u8_f16(vcvt_f16_f32(a.raw)));
}

// An index past the table gives zero, so one lookup widens four bytes.
RB_INLINE I32 load_bytes(const uint8_t* p) {
  const uint8x16_t four = vreinterpretq_u8_u32(vdupq_n_u32(read_unaligned<uint32_t>(p)));
  const uint32x4_t spread = {0xffffff00, 0xffffff01, 0xffffff02, 0xffffff03};
  return {vreinterpretq_s32_u8(vqtbl1q_u8(four, vreinterpretq_u8_u32(spread)))};
}
RB_INLINE void store_bytes(void* p, I32 a) {
  const int16x4_t shorts = vmovn_s32(a.raw);
  write_unaligned(p, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}
RB_INLINE I32 load_nibbles(const uint8_t* row, int64_t column) {
  const uint32x4_t all = vreinterpretq_u32_u16(vdupq_n_u16(read_unaligned<uint16_t>(row + (column >> 1))));
  return signed_lanes(vshlq_u32(all, int32x4_t{0, -4, -8, -12})) & splat_int(15);
}
RB_INLINE I32 load_last_bytes(const uint8_t* p, int) { return load_bytes(p); }
RB_INLINE I32 load_last_nibbles(const uint8_t* row, int64_t column, int) { return load_nibbles(row, column); }

}  // namespace rb::RB_ISA
