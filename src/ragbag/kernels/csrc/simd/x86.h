// x86 intrinsics. A test build gets those past AVX2 from SIMDe, so that it runs on any AVX2 machine.
#pragma once

#if defined(RB_EMULATED) && (defined(RB_AVX512) || defined(RB_VNNI))
#define RB_SIMDE 1
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include "simd/x86_emulated.h"
#else
// GCC 12's own AVX-512 headers set off these warnings.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// An intrinsic at this ISA's full width.
#if defined(RB_AVX512)
#define RB_X86(operation) _mm512_##operation
#else
#define RB_X86(operation) _mm256_##operation
#endif
