// The last values of a stored row, on AVX2 and AVX-512. vec_scalar.h says what each operation does.
//
// A masked load waits for every cache line under the whole vector. The line after a row is not prefetched, so
// that doubles the time of a narrow row. These loads stay inside the row.
#pragma once

#ifdef RB_AVX512
#include "simd/vec_avx512.h"
#else
#include "simd/vec_avx2.h"
#endif

namespace rb::RB_ISA {

template <int kBytes>
RB_INLINE __m256i load_low(const uint8_t* p) {
  if constexpr (kBytes == 32) return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p));
  __m128i low;
  if constexpr (kBytes == 16) low = _mm_loadu_si128(reinterpret_cast<const __m128i*>(p));
  if constexpr (kBytes == 8) low = _mm_cvtsi64_si128(read_unaligned<int64_t>(p));
  if constexpr (kBytes == 4) low = _mm_cvtsi32_si128(read_unaligned<int32_t>(p));
  if constexpr (kBytes == 2) low = _mm_cvtsi32_si128(read_unaligned<uint16_t>(p));
  return _mm256_castsi128_si256(low);
}

// kCount floats or halves, in the first lanes.
template <int kValueBytes, int kCount>
RB_INLINE F32 load_few(const uint8_t* p) {
  const __m256i low = load_low<kValueBytes * kCount>(p);
#ifdef RB_AVX512
  return {kValueBytes == 2 ? _mm512_cvtph_ps(low) : _mm512_castps256_ps512(_mm256_castsi256_ps(low))};
#else
  return {kValueBytes == 2 ? _mm256_cvtph_ps(_mm256_castsi256_si128(low)) : _mm256_castsi256_ps(low)};
#endif
}

// The first kCount lanes of `front`, and then the lanes of `back` moved up by `shift`.
template <int kCount>
RB_INLINE F32 overlap(F32 front, F32 back, int shift) {
  const I32 from = load_int(kLaneIndices) - splat_int(shift);
#ifdef RB_AVX512
  return {_mm512_mask_permutexvar_ps(front.raw, uint16_t(~first_lanes(kCount)), from.raw, back.raw)};
#else
  return {_mm256_blend_ps(_mm256_permutevar8x32_ps(back.raw, from.raw), front.raw, (1 << kCount) - 1)};
#endif
}

// One load from each end covers kCount to 2 * kCount values.
template <int kValueBytes, int kCount = kLanes / 2>
RB_INLINE F32 load_from_ends(const uint8_t* p, int n) {
  if constexpr (kCount == 1) {
    return load_few<kValueBytes, 1>(p);
  } else {
    if (n < kCount) return load_from_ends<kValueBytes, kCount / 2>(p, n);
    const F32 back = load_few<kValueBytes, kCount>(p + (n - kCount) * kValueBytes);
    return overlap<kCount>(load_few<kValueBytes, kCount>(p), back, n - kCount);
  }
}

RB_INLINE F32 load_last_floats(const uint8_t* p, int n) { return load_from_ends<4>(p, n); }
RB_INLINE F32 load_last_halves(const uint8_t* p, int n) { return load_from_ends<2>(p, n); }

}  // namespace rb::RB_ISA
