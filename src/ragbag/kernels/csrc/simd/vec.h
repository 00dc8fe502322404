// The vector types that kernels are written over, in namespace rb::RB_ISA. Every operation gives the same
// bits in each lane on every ISA. vec_scalar.h says what each one does.
#pragma once

#include "base/types.h"

#if defined(RB_AVX512)
#include "simd/vec_avx512.h"
#elif defined(RB_AVX2)
#include "simd/vec_avx2.h"
#elif defined(RB_NEON)
#include "simd/vec_neon.h"
#else
#include "simd/vec_scalar.h"
#endif
