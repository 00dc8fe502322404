// Operations on 32-bit words that put one row in each lane.
//
// transpose_chunk  reads 16 bytes at one offset of kLanes rows; lane r of words[w] is word w of row r
// high_bytes       the high byte of each 16-bit half
// PairSums         running sums of a.low * b.low + a.high * b.high, over int16 halves
#pragma once

#include "simd/vec.h"

namespace rb::RB_ISA {

constexpr int64_t kChunkBytes = 16;

// Where each of some rows begins.
using RowStarts = const uint8_t* const*;

#if defined(RB_AVX512) || defined(RB_AVX2)

RB_INLINE __m256i load_two_chunks(RowStarts rows, int64_t at) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(read_unaligned<__m128i>(rows[0] + at)),
                                 read_unaligned<__m128i>(rows[4] + at), 1);
}

#if defined(RB_AVX512)
RB_INLINE __m512i load_every_fourth(RowStarts rows, int64_t at) {
  return _mm512_inserti64x4(_mm512_castsi256_si512(load_two_chunks(rows, at)), load_two_chunks(rows + 8, at),
                            1);
}
#else
RB_INLINE __m256i load_every_fourth(RowStarts rows, int64_t at) { return load_two_chunks(rows, at); }
#endif

RB_INLINE void transpose_chunk(RowStarts rows, int64_t at, I32 (&words)[4]) {
  const auto a = load_every_fourth(rows, at), b = load_every_fourth(rows + 1, at);
  const auto c = load_every_fourth(rows + 2, at), d = load_every_fourth(rows + 3, at);
  const auto ab_low = RB_X86(unpacklo_epi32)(a, b), ab_high = RB_X86(unpackhi_epi32)(a, b);
  const auto cd_low = RB_X86(unpacklo_epi32)(c, d), cd_high = RB_X86(unpackhi_epi32)(c, d);
  words[0] = {RB_X86(unpacklo_epi64)(ab_low, cd_low)};
  words[1] = {RB_X86(unpackhi_epi64)(ab_low, cd_low)};
  words[2] = {RB_X86(unpacklo_epi64)(ab_high, cd_high)};
  words[3] = {RB_X86(unpackhi_epi64)(ab_high, cd_high)};
}

RB_INLINE I32 high_bytes(I32 a) { return {RB_X86(srli_epi16)(a.raw, 8)}; }

struct PairSums {
  // Not an I32: GCC would carry that through a loop twice, as 32-bit and as 64-bit lanes, and spill.
  typedef uint32_t Lanes __attribute__((vector_size(4 * kLanes)));
  Lanes sums = {};

  RB_INLINE void add(I32 a, I32 b) {
    const I32 products{RB_X86(madd_epi16)(a.raw, b.raw)};
    sums += read_unaligned<Lanes>(&products);
  }
  RB_INLINE F32 total() const { return to_float(read_unaligned<I32>(&sums)); }
};

#if defined(RB_VNNI)
// Running sums of unsigned bytes times two signed digits each. They may wrap, as long as the total fits.
struct DigitSums {
  I32 high = splat_int(0), low = splat_int(0);

  RB_INLINE void add(I32 bytes, const I32 (&digits)[2]) {
    high = add_byte_products(high, bytes, digits[0]);
    low = add_byte_products(low, bytes, digits[1]);
  }
  RB_INLINE F32 total() const { return to_float(shift_left<8>(high) + low); }
};
#endif

#elif defined(RB_NEON)

RB_INLINE void transpose_chunk(RowStarts rows, int64_t at, I32 (&words)[4]) {
  const int32x4x2_t ac = vzipq_s32(load_int(rows[0] + at).raw, load_int(rows[2] + at).raw);
  const int32x4x2_t bd = vzipq_s32(load_int(rows[1] + at).raw, load_int(rows[3] + at).raw);
  words[0] = {vzip1q_s32(ac.val[0], bd.val[0])};
  words[1] = {vzip2q_s32(ac.val[0], bd.val[0])};
  words[2] = {vzip1q_s32(ac.val[1], bd.val[1])};
  words[3] = {vzip2q_s32(ac.val[1], bd.val[1])};
}

RB_INLINE I32 high_bytes(I32 a) {
  return {vreinterpretq_s32_u16(vshrq_n_u16(vreinterpretq_u16_s32(a.raw), 8))};
}

struct PairSums {
  int32x4_t low = vdupq_n_s32(0), high = vdupq_n_s32(0);

  RB_INLINE void add(I32 a, I32 b) {
    const int16x8_t x = vreinterpretq_s16_s32(a.raw), y = vreinterpretq_s16_s32(b.raw);
    low = vmlal_s16(low, vget_low_s16(x), vget_low_s16(y));
    high = vmlal_high_s16(high, x, y);
  }
  RB_INLINE F32 total() const { return to_float({vpaddq_s32(low, high)}); }
};

#else

RB_INLINE void transpose_chunk(RowStarts rows, int64_t at, I32 (&words)[4]) {
  for (int w = 0; w < 4; ++w) words[w] = load_int(rows[0] + at + 4 * w);
}

RB_INLINE I32 high_bytes(I32 a) { return shift_right<8>(a) & splat_int(0x00ff00ff); }

struct PairSums {
  int32_t sum = 0;

  RB_INLINE void add(I32 a, I32 b) { sum += int16_t(a.raw) * int16_t(b.raw) + (a.raw >> 16) * (b.raw >> 16); }
  RB_INLINE F32 total() const { return {static_cast<float>(sum)}; }
};

#endif

// Running sums of products of words that hold floats.
struct FloatSums {
  F32 sums = splat(0);

  RB_INLINE void add(I32 a, I32 b) {
#if defined(RB_SCALAR)
    sums = bits_as_float(a) * bits_as_float(b) + sums;  // without the instruction, fma is a slow call
#else
    sums = fma(bits_as_float(a), bits_as_float(b), sums);
#endif
  }
  RB_INLINE F32 total() const { return sums; }
};

template <Format kFormat>
constexpr bool kHasCodes = kFormat == Format::kInt8 || kFormat == Format::kInt4;

template <bool kCodes>
struct SumsOf {
  using Type = FloatSums;
};
template <>
struct SumsOf<true> {
  using Type = PairSums;
};

// The factors in one stored word: a float, or for n codes n / 2 pairs, of which pair j is codes j and j + n
// / 2.
template <Format kFormat>
constexpr int kStepsPerWord = kFormat == Format::kInt8   ? 2
                              : kFormat == Format::kInt4 ? 4
                                                         : 1;

template <Format kFormat>
RB_INLINE I32 step_of(I32 word, int step) {
  if constexpr (kFormat == Format::kInt8) return step ? high_bytes(word) : word & splat_int(0x00ff00ff);
  if constexpr (kFormat == Format::kInt4) {
    if (step & 1) word = shift_right<4>(word);
    if (step & 2) word = shift_right<8>(word);
    return word & splat_int(0x000f000f);
  }
  return word;
}

// A word with only its first `bits` set, if there are any.
RB_INLINE int32_t low_bits(int64_t bits) {
  return static_cast<int32_t>((uint64_t{1} << lesser<int64_t>(larger<int64_t>(bits, 0), 32)) - 1);
}

}  // namespace rb::RB_ISA
