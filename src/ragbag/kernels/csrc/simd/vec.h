// The vector types that kernels are written over, in namespace rb::RB_ISA. Every operation gives the same
// bits in each lane on every ISA. vec_scalar.h says what each one does.
#pragma once

#include "base/types.h"

#if defined(RB_AVX512)
#include "simd/vec_avx512.h"
#include "simd/x86_tails.h"
#elif defined(RB_AVX2)
#include "simd/vec_avx2.h"
#include "simd/x86_tails.h"
#elif defined(RB_NEON)
#include "simd/vec_neon.h"
#else
#include "simd/vec_scalar.h"
#endif

namespace rb::RB_ISA {

// Keeps a vector in its register. Without this, GCC on x86 reloads the weights for each row of a tile, and
// copies and spills the sums on each turn of the loop.
template <class Vector>
RB_INLINE Vector pinned(Vector vector) {
#if (defined(RB_AVX2) || defined(RB_AVX512)) && !defined(RB_SIMDE)
  __asm__ volatile("" : "+v"(vector.raw));
#endif
  return vector;
}

#if defined(RB_VNNI)
// Adds four products of unsigned and signed bytes to each lane.
RB_INLINE I32 add_byte_products(I32 sum, I32 unsigned_bytes, I32 signed_bytes) {
#if defined(RB_AVX512)
  return pinned(I32{_mm512_dpbusd_epi32(sum.raw, unsigned_bytes.raw, signed_bytes.raw)});
#else
  return pinned(I32{_mm256_dpbusd_avx_epi32(sum.raw, unsigned_bytes.raw, signed_bytes.raw)});
#endif
}
#endif

// Combines all lanes into each lane: halves first, then quarters and so on.
template <int kDistance = kLanes / 2, int kLastDistance = 1, class Combine>
RB_INLINE F32 fold_lanes(F32 a, const Combine& combine) {
  if constexpr (kDistance < kLastDistance) {
    return a;
  } else {
    return fold_lanes<kDistance / 2, kLastDistance>(combine(a, swap_lanes<kDistance>(a)), combine);
  }
}

// Lane i takes vectors first + i % kCount, folded over the lanes of its group of kCount.
template <int kCount, class Vectors, class Combine>
RB_INLINE F32 fold_groups(const Vectors& vectors, int first, const Combine& combine) {
  if constexpr (kCount == 1) {
    return vectors(first);
  } else {
    constexpr int kHalf = kCount / 2;
    const Mask lower = (load_int(kLaneIndices) & splat_int(kHalf)) == splat_int(0);
    const F32 a = fold_groups<kHalf>(vectors, first, combine),
              b = fold_groups<kHalf>(vectors, first + kHalf, combine);
    return combine(select(lower, a, b), swap_lanes<kHalf>(select(lower, b, a)));
  }
}

// Folds the lanes of vectors(i) into lane i, for kCount vectors at once. The order differs from fold_lanes's,
// so `combine` must not round.
template <int kCount, class Vectors, class Combine>
RB_INLINE F32 fold_each(const Vectors& vectors, const Combine& combine) {
  return fold_lanes<kLanes / 2, kCount>(fold_groups<kCount>(vectors, 0, combine), combine);
}

}  // namespace rb::RB_ISA
