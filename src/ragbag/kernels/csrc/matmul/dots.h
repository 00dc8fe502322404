// Each ISA's exact way to add four products of int8 codes to a 32-bit lane.
//
// Weights are in [-128, 127], and activations in [-127, 127]. ReducedDot may also assume that the first two
// activations of a word, and the last two, add up to at most 128 in size. FullDot may not.
#pragma once

#include "simd/vec.h"

namespace rb::RB_ISA {

// As a float, which GCC broadcasts straight from memory. An integer can go through a general register.
RB_INLINE I32 splat_word(const int32_t* word) {
  return kLanes == 1 ? load_int(word) : bits_of(splat(read_unaligned<float>(word)));
}

struct ByteDot {
  static constexpr bool kWide = false;
  using Inputs = I32;
  static RB_INLINE I32 inputs(const int32_t* word, int64_t /*plane*/) { return splat_word(word); }
  static RB_INLINE I32 weights(const int32_t* words) { return pinned(load_int(words)); }
};

#if defined(RB_AVX2) || defined(RB_AVX512)

// x86 multiplies unsigned bytes by signed ones. Making the weights the unsigned side lets a large activation
// share its 16-bit sum with a small one, where unsigned activations would each be held to half the range.
constexpr int kWeightOffset = 128;

#if defined(RB_VNNI)

struct FullDot : ByteDot {
  static constexpr int kTileRows = kLanes == 16 ? 4 : 3;
  static RB_INLINE I32 add(I32 sum, I32 weights, I32 inputs) {
    return add_byte_products(sum, weights, inputs);
  }
};
using ReducedDot = FullDot;

#else

struct ReducedDot : ByteDot {
  static constexpr int kTileRows = kLanes == 16 ? 4 : 2;
  // Two products share a saturating 16-bit sum here, and 255 * 128 just fits.
  static RB_INLINE I32 add(I32 sum, I32 weights, I32 inputs) {
    const auto pairs = RB_X86(maddubs_epi16)(weights.raw, inputs.raw);
    return pinned(sum + I32{RB_X86(madd_epi16)(pairs, RB_X86(set1_epi16)(1))});
  }
};

// Widens both sides to 16 bits, so nothing can saturate.
struct FullDot {
  static constexpr bool kWide = true;
  static constexpr int kTileRows = kLanes == 16 ? 4 : 2;
  struct Inputs {
    I32 even, odd;
  };
  static RB_INLINE Inputs inputs(const int32_t* word, int64_t plane) {
    return {splat_word(word), splat_word(word + plane)};
  }
  static RB_INLINE Inputs weights(const int32_t* words) {
    const I32 bytes = pinned(load_int(words));
    return {bytes & splat_int(0x00ff00ff), {RB_X86(srli_epi16)(bytes.raw, 8)}};
  }
  static RB_INLINE I32 add(I32 sum, Inputs weights, Inputs inputs) {
    sum = pinned(sum + I32{RB_X86(madd_epi16)(weights.even.raw, inputs.even.raw)});
    return pinned(sum + I32{RB_X86(madd_epi16)(weights.odd.raw, inputs.odd.raw)});
  }
};

#endif

#else

constexpr int kWeightOffset = 0;

#if defined(RB_NEON_DOT)

struct FullDot : ByteDot {
  static constexpr int kTileRows = 4;
  static RB_INLINE I32 add(I32 sum, I32 weights, I32 inputs) {
    return {vdotq_s32(sum.raw, vreinterpretq_s8_s32(weights.raw), vreinterpretq_s8_s32(inputs.raw))};
  }
};

#elif defined(RB_NEON)

// Each half of a vector takes one pair of every word. Two signed products fit 16 bits: 2 * 128 * 127.
struct FullDot {
  static constexpr bool kWide = false;
  static constexpr int kTileRows = 3;
  struct Inputs {
    int8x8_t first;
    int8x16_t second;
  };
  static RB_INLINE Inputs inputs(const int32_t* word, int64_t /*plane*/) {
    const char* bytes = reinterpret_cast<const char*>(word);
    return {vreinterpret_s8_s16(vdup_n_s16(read_unaligned<int16_t>(bytes))),
            vreinterpretq_s8_s16(vdupq_n_s16(read_unaligned<int16_t>(bytes + 2)))};
  }
  static RB_INLINE int8x16_t weights(const int32_t* words) {
    const uint8x16_t pairs_apart = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return vqtbl1q_s8(vreinterpretq_s8_s32(load_int(words).raw), pairs_apart);
  }
  static RB_INLINE I32 add(I32 sum, int8x16_t weights, Inputs inputs) {
    const int16x8_t first = vmull_s8(vget_low_s8(weights), inputs.first);
    return {vpadalq_s16(sum.raw, vmlal_high_s8(first, weights, inputs.second))};
  }
};

#else

struct FullDot : ByteDot {
  static constexpr int kTileRows = 1;
  static RB_INLINE I32 add(I32 sum, I32 weights, I32 inputs) {
    RB_UNROLL for (int shift = 0; shift < 32; shift += 8) {
      sum.raw += static_cast<int8_t>(weights.raw >> shift) * static_cast<int8_t>(inputs.raw >> shift);
    }
    return sum;
  }
};

#endif
using ReducedDot = FullDot;

#endif

}  // namespace rb::RB_ISA
