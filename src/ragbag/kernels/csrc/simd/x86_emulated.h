// Intrinsics that SIMDe 0.8.2 lacks, or emulates by touching masked-off memory. For test builds only.
#pragma once

#include "base/types.h"

namespace rb::RB_ISA::emulated {

template <class Vector, int kBytes>
RB_INLINE Vector masked_load(uint64_t mask, const void* from) {
  uint8_t lanes[sizeof(Vector)] = {};
  for (size_t i = 0; i < sizeof lanes; ++i) {
    if (mask >> (i / kBytes) & 1) lanes[i] = static_cast<const uint8_t*>(from)[i];
  }
  return read_unaligned<Vector>(lanes);
}

template <int kBytes, class Vector>
RB_INLINE void masked_store(void* to, uint64_t mask, Vector value) {
  for (size_t i = 0; i < sizeof value; ++i) {
    if (mask >> (i / kBytes) & 1) static_cast<uint8_t*>(to)[i] = reinterpret_cast<const uint8_t*>(&value)[i];
  }
}

template <class Wide, class Half>
RB_INLINE Wide join(Half low, Half high) {
  const Half halves[] = {low, high};
  return read_unaligned<Wide>(halves);
}

template <class Half, class Wide>
RB_INLINE Half half_of(Wide value, int which) {
  return read_unaligned<Half>(reinterpret_cast<const char*>(&value) + which * sizeof(Half));
}

RB_INLINE __m512i cvtepu8_epi32(__m128i v) {
  return join<__m512i>(_mm256_cvtepu8_epi32(v), _mm256_cvtepu8_epi32(_mm_srli_si128(v, 8)));
}

RB_INLINE __m512 cvtph_ps(__m256i v) {
  return join<__m512>(_mm256_cvtph_ps(half_of<__m128i>(v, 0)), _mm256_cvtph_ps(half_of<__m128i>(v, 1)));
}

RB_INLINE __m256i cvtps_ph(__m512 v) {
  return join<__m256i>(_mm256_cvtps_ph(half_of<__m256>(v, 0), 0), _mm256_cvtps_ph(half_of<__m256>(v, 1), 0));
}

RB_INLINE __m512i cvtps_epi32(__m512 v) {
  return join<__m512i>(_mm256_cvtps_epi32(half_of<__m256>(v, 0)), _mm256_cvtps_epi32(half_of<__m256>(v, 1)));
}

RB_INLINE __m512 cvtepi32_ps(__m512i v) {
  return join<__m512>(_mm256_cvtepi32_ps(half_of<__m256i>(v, 0)), _mm256_cvtepi32_ps(half_of<__m256i>(v, 1)));
}

RB_INLINE __m128i cvtepi32_epi8(__m512i v) {
  uint8_t bytes[16];
  for (int i = 0; i < 16; ++i) bytes[i] = half_of<uint8_t>(v, 4 * i);
  return read_unaligned<__m128i>(bytes);
}

}  // namespace rb::RB_ISA::emulated

#undef _mm512_maskz_loadu_ps
#undef _mm512_mask_storeu_ps
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepi32_epi8
#define _mm512_maskz_loadu_ps emulated::masked_load<__m512, 4>
#define _mm512_mask_storeu_ps emulated::masked_store<4>
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_cvtps_ph(v, rounding) emulated::cvtps_ph(v)
#define _mm512_cvtps_epi32 emulated::cvtps_epi32
#define _mm512_cvtepi32_ps emulated::cvtepi32_ps
#define _mm512_cvtepi32_epi8 emulated::cvtepi32_epi8
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
