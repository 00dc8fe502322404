// Sixteen lanes. vec_scalar.h says what each operation does.
#pragma once

#include "base/types.h"
#include "simd/x86.h"

namespace rb::RB_ISA {

constexpr int kLanes = 16;

struct F32 {
  __m512 raw;
};
struct I32 {
  __m512i raw;
};
struct Mask {
  uint16_t raw;
};

RB_INLINE uint16_t first_lanes(int n) { return static_cast<uint16_t>((1u << n) - 1); }

RB_INLINE F32 splat(float x) { return {_mm512_set1_ps(x)}; }
RB_INLINE F32 load(const void* p) { return {_mm512_loadu_ps(p)}; }
RB_INLINE void store(void* p, F32 a) { _mm512_storeu_ps(p, a.raw); }
RB_INLINE F32 load_first(const void* p, int n) { return {_mm512_maskz_loadu_ps(first_lanes(n), p)}; }
RB_INLINE void store_first(void* p, F32 a, int n) { _mm512_mask_storeu_ps(p, first_lanes(n), a.raw); }

RB_INLINE F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.raw, b.raw)}; }
RB_INLINE F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.raw, b.raw)}; }
RB_INLINE F32 operator*(F32 a, F32 b) { return {_mm512_mul_ps(a.raw, b.raw)}; }
RB_INLINE F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.raw, b.raw)}; }
RB_INLINE F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.raw, b.raw, c.raw)}; }
RB_INLINE F32 sqrt(F32 a) { return {_mm512_sqrt_ps(a.raw)}; }
RB_INLINE F32 abs(F32 a) { return {_mm512_andnot_ps(_mm512_set1_ps(-0.0f), a.raw)}; }
RB_INLINE F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.raw, b.raw)}; }
RB_INLINE F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.raw, b.raw)}; }

RB_INLINE Mask operator>(F32 a, F32 b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_GT_OQ)}; }
RB_INLINE Mask operator>=(F32 a, F32 b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_GE_OQ)}; }
RB_INLINE Mask operator==(I32 a, I32 b) { return {_mm512_cmpeq_epi32_mask(a.raw, b.raw)}; }
RB_INLINE F32 select(Mask m, F32 yes, F32 no) { return {_mm512_mask_blend_ps(m.raw, no.raw, yes.raw)}; }
RB_INLINE unsigned mask_bits(Mask m) { return m.raw; }

template <int kDistance>
RB_INLINE F32 swap_lanes(F32 a) {
  const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  return {_mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(kDistance)), a.raw)};
}
RB_INLINE float first_lane(F32 a) { return _mm_cvtss_f32(_mm512_castps512_ps128(a.raw)); }

RB_INLINE I32 splat_int(int32_t x) { return {_mm512_set1_epi32(x)}; }
RB_INLINE I32 load_int(const void* p) { return {_mm512_loadu_si512(p)}; }
RB_INLINE void store(void* p, I32 a) { _mm512_storeu_si512(p, a.raw); }
RB_INLINE I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.raw, b.raw)}; }
RB_INLINE I32 operator-(I32 a, I32 b) { return {_mm512_sub_epi32(a.raw, b.raw)}; }
RB_INLINE I32 operator&(I32 a, I32 b) { return {_mm512_and_si512(a.raw, b.raw)}; }
RB_INLINE I32 operator|(I32 a, I32 b) { return {_mm512_or_si512(a.raw, b.raw)}; }
template <int kBits>
RB_INLINE I32 shift_left(I32 a) {
  return {_mm512_slli_epi32(a.raw, kBits)};
}
template <int kBits>
RB_INLINE I32 shift_right(I32 a) {
  return {_mm512_srli_epi32(a.raw, kBits)};
}

RB_INLINE F32 to_float(I32 a) { return {_mm512_cvtepi32_ps(a.raw)}; }
RB_INLINE I32 round_to_int(F32 a) { return {_mm512_cvtps_epi32(a.raw)}; }
RB_INLINE F32 bits_as_float(I32 a) { return {_mm512_castsi512_ps(a.raw)}; }
RB_INLINE I32 bits_of(F32 a) { return {_mm512_castps_si512(a.raw)}; }

RB_INLINE F32 splat_half(const void* p) {
  return {_mm512_cvtph_ps(_mm256_set1_epi16(read_unaligned<int16_t>(p)))};
}
RB_INLINE F32 load_halves(const void* p) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(p)))};
}
RB_INLINE void store_halves(void* p, F32 a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}

RB_INLINE I32 load_bytes(const uint8_t* p) {
  return {_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))};
}
RB_INLINE void store_bytes(void* p, I32 a) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtepi32_epi8(a.raw));
}
RB_INLINE I32 spread_nibbles(__m128i packed) {
  const __m128i low_then_high = _mm_unpacklo_epi8(packed, _mm_srli_epi16(packed, 4));
  return {_mm512_cvtepu8_epi32(_mm_and_si128(low_then_high, _mm_set1_epi8(15)))};
}
RB_INLINE I32 load_nibbles(const uint8_t* row, int64_t column) {
  return spread_nibbles(_mm_cvtsi64_si128(read_unaligned<int64_t>(row + (column >> 1))));
}
// Not masked, for the reason in x86_tails.h.
RB_INLINE I32 load_last_bytes(const uint8_t* p, int n) {
  if (n >= kLanes / 2) return load_bytes(p);
  return {_mm512_cvtepu8_epi32(_mm_cvtsi64_si128(read_unaligned<int64_t>(p)))};
}
RB_INLINE I32 load_last_nibbles(const uint8_t* row, int64_t column, int n) {
  if (n >= kLanes / 2) return load_nibbles(row, column);
  return spread_nibbles(_mm_cvtsi32_si128(read_unaligned<int32_t>(row + (column >> 1))));
}

}  // namespace rb::RB_ISA
