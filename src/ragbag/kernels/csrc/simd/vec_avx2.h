// Eight lanes. vec_scalar.h says what each operation does.
#pragma once

#include "base/types.h"
#include "simd/x86.h"

namespace rb::RB_ISA {

constexpr int kLanes = 8;

struct F32 {
  __m256 raw;
};
struct I32 {
  __m256i raw;
};
struct Mask {
  __m256 raw;
};

RB_INLINE __m256i first_lanes(int n) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

RB_INLINE F32 splat(float x) { return {_mm256_set1_ps(x)}; }
RB_INLINE F32 load(const void* p) { return {_mm256_loadu_ps(static_cast<const float*>(p))}; }
RB_INLINE void store(void* p, F32 a) { _mm256_storeu_ps(static_cast<float*>(p), a.raw); }
RB_INLINE F32 load_first(const void* p, int n) {
  return {_mm256_maskload_ps(static_cast<const float*>(p), first_lanes(n))};
}
// In pieces, because a masked store takes tens of cycles on AMD.
RB_INLINE void store_first(void* p, F32 a, int n) {
  if (n == kLanes) return store(p, a);
  float* to = static_cast<float*>(p);
  __m128 rest = _mm256_castps256_ps128(a.raw);
  if (n & 4) {
    _mm_storeu_ps(to, rest);
    rest = _mm256_extractf128_ps(a.raw, 1);
    to += 4;
  }
  if (n & 2) {
    write_unaligned(to, _mm_cvtsd_f64(_mm_castps_pd(rest)));
    rest = _mm_movehl_ps(rest, rest);
    to += 2;
  }
  if (n & 1) write_unaligned(to, _mm_cvtss_f32(rest));
}

RB_INLINE F32 operator+(F32 a, F32 b) { return {_mm256_add_ps(a.raw, b.raw)}; }
RB_INLINE F32 operator-(F32 a, F32 b) { return {_mm256_sub_ps(a.raw, b.raw)}; }
RB_INLINE F32 operator*(F32 a, F32 b) { return {_mm256_mul_ps(a.raw, b.raw)}; }
RB_INLINE F32 operator/(F32 a, F32 b) { return {_mm256_div_ps(a.raw, b.raw)}; }
RB_INLINE F32 fma(F32 a, F32 b, F32 c) { return {_mm256_fmadd_ps(a.raw, b.raw, c.raw)}; }
RB_INLINE F32 sqrt(F32 a) { return {_mm256_sqrt_ps(a.raw)}; }
RB_INLINE F32 abs(F32 a) { return {_mm256_andnot_ps(_mm256_set1_ps(-0.0f), a.raw)}; }
RB_INLINE F32 max(F32 a, F32 b) { return {_mm256_max_ps(a.raw, b.raw)}; }
RB_INLINE F32 min(F32 a, F32 b) { return {_mm256_min_ps(a.raw, b.raw)}; }

RB_INLINE Mask operator>(F32 a, F32 b) { return {_mm256_cmp_ps(a.raw, b.raw, _CMP_GT_OQ)}; }
RB_INLINE Mask operator>=(F32 a, F32 b) { return {_mm256_cmp_ps(a.raw, b.raw, _CMP_GE_OQ)}; }
RB_INLINE Mask operator==(I32 a, I32 b) { return {_mm256_castsi256_ps(_mm256_cmpeq_epi32(a.raw, b.raw))}; }
RB_INLINE F32 select(Mask m, F32 yes, F32 no) { return {_mm256_blendv_ps(no.raw, yes.raw, m.raw)}; }
RB_INLINE unsigned mask_bits(Mask m) { return static_cast<unsigned>(_mm256_movemask_ps(m.raw)); }

template <int kDistance>
RB_INLINE F32 swap_lanes(F32 a) {
  if constexpr (kDistance == 4) return {_mm256_permute2f128_ps(a.raw, a.raw, 1)};
  constexpr int kOrder = kDistance == 2 ? 0x4e : 0xb1;
  return {_mm256_shuffle_ps(a.raw, a.raw, kOrder)};
}
RB_INLINE float first_lane(F32 a) { return _mm_cvtss_f32(_mm256_castps256_ps128(a.raw)); }

RB_INLINE I32 splat_int(int32_t x) { return {_mm256_set1_epi32(x)}; }
RB_INLINE I32 load_int(const void* p) { return {_mm256_loadu_si256(static_cast<const __m256i*>(p))}; }
RB_INLINE void store(void* p, I32 a) { _mm256_storeu_si256(static_cast<__m256i*>(p), a.raw); }
RB_INLINE I32 operator+(I32 a, I32 b) { return {_mm256_add_epi32(a.raw, b.raw)}; }
RB_INLINE I32 operator-(I32 a, I32 b) { return {_mm256_sub_epi32(a.raw, b.raw)}; }
RB_INLINE I32 operator&(I32 a, I32 b) { return {_mm256_and_si256(a.raw, b.raw)}; }
RB_INLINE I32 operator|(I32 a, I32 b) { return {_mm256_or_si256(a.raw, b.raw)}; }
template <int kBits>
RB_INLINE I32 shift_left(I32 a) {
  return {_mm256_slli_epi32(a.raw, kBits)};
}
template <int kBits>
RB_INLINE I32 shift_right(I32 a) {
  return {_mm256_srli_epi32(a.raw, kBits)};
}

RB_INLINE F32 to_float(I32 a) { return {_mm256_cvtepi32_ps(a.raw)}; }
RB_INLINE I32 round_to_int(F32 a) { return {_mm256_cvtps_epi32(a.raw)}; }
RB_INLINE F32 bits_as_float(I32 a) { return {_mm256_castsi256_ps(a.raw)}; }
RB_INLINE I32 bits_of(F32 a) { return {_mm256_castps_si256(a.raw)}; }

RB_INLINE F32 splat_half(const void* p) {
  return {_mm256_cvtph_ps(_mm_set1_epi16(read_unaligned<int16_t>(p)))};
}
RB_INLINE F32 load_halves(const void* p) {
  return {_mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(p)))};
}
RB_INLINE void store_halves(void* p, F32 a) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm256_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}

RB_INLINE I32 load_bytes(const uint8_t* p) {
  return {_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_unaligned<int64_t>(p)))};
}
RB_INLINE void store_bytes(void* p, I32 a) {
  const __m256i low = _mm256_shuffle_epi8(a.raw, _mm256_set1_epi32(0x0c080400));
  const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  write_unaligned(p, _mm_cvtsi128_si64(both));
}
RB_INLINE I32 load_nibbles(const uint8_t* row, int64_t column) {
  const __m256i all = _mm256_set1_epi32(read_unaligned<int32_t>(row + (column >> 1)));
  return I32{_mm256_srlv_epi32(all, _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28))} & splat_int(15);
}
RB_INLINE I32 load_last_bytes(const uint8_t* p, int) { return load_bytes(p); }
RB_INLINE I32 load_last_nibbles(const uint8_t* row, int64_t column, int) { return load_nibbles(row, column); }

}  // namespace rb::RB_ISA
