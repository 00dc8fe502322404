// One lane: the meaning of every vector operation. Pointers need no alignment.
#pragma once

#include "base/half.h"

namespace rb::RB_ISA {

constexpr int kLanes = 1;

struct F32 {
  float raw;
};
struct I32 {
  int32_t raw;
};
struct Mask {
  bool raw;
};

RB_INLINE F32 splat(float x) { return {x}; }
RB_INLINE F32 load(const void* p) { return {read_unaligned<float>(p)}; }
RB_INLINE void store(void* p, F32 a) { write_unaligned(p, a.raw); }
// The first n lanes, 1 <= n <= kLanes, touching no other memory. The other lanes load as zero.
RB_INLINE F32 load_first(const void* p, int) { return load(p); }
RB_INLINE void store_first(void* p, F32 a, int) { store(p, a); }

RB_INLINE F32 operator+(F32 a, F32 b) { return {a.raw + b.raw}; }
RB_INLINE F32 operator-(F32 a, F32 b) { return {a.raw - b.raw}; }
RB_INLINE F32 operator*(F32 a, F32 b) { return {a.raw * b.raw}; }
RB_INLINE F32 operator/(F32 a, F32 b) { return {a.raw / b.raw}; }
// a * b + c, rounded once.
RB_INLINE F32 fma(F32 a, F32 b, F32 c) { return {__builtin_fmaf(a.raw, b.raw, c.raw)}; }
RB_INLINE F32 sqrt(F32 a) { return {__builtin_sqrtf(a.raw)}; }
RB_INLINE F32 abs(F32 a) { return {__builtin_fabsf(a.raw)}; }
// Compare and select: b for a NaN or for zeros of both signs.
RB_INLINE F32 max(F32 a, F32 b) { return a.raw > b.raw ? a : b; }
RB_INLINE F32 min(F32 a, F32 b) { return a.raw < b.raw ? a : b; }

RB_INLINE Mask operator>(F32 a, F32 b) { return {a.raw > b.raw}; }
RB_INLINE Mask operator>=(F32 a, F32 b) { return {a.raw >= b.raw}; }
RB_INLINE Mask operator==(I32 a, I32 b) { return {a.raw == b.raw}; }
RB_INLINE F32 select(Mask m, F32 yes, F32 no) { return m.raw ? yes : no; }
// Bit i is lane i.
RB_INLINE unsigned mask_bits(Mask m) { return m.raw; }

// Lane i takes lane i ^ kDistance, a power of two below kLanes.
template <int kDistance>
RB_INLINE F32 swap_lanes(F32 a) {
  return a;
}
RB_INLINE float first_lane(F32 a) { return a.raw; }

RB_INLINE I32 splat_int(int32_t x) { return {x}; }
RB_INLINE I32 load_int(const void* p) { return {read_unaligned<int32_t>(p)}; }
RB_INLINE void store(void* p, I32 a) { write_unaligned(p, a.raw); }
// Integer arithmetic wraps, and shifts fill with zeros.
RB_INLINE I32 operator+(I32 a, I32 b) { return {int32_t(uint32_t(a.raw) + uint32_t(b.raw))}; }
RB_INLINE I32 operator-(I32 a, I32 b) { return {int32_t(uint32_t(a.raw) - uint32_t(b.raw))}; }
RB_INLINE I32 operator&(I32 a, I32 b) { return {a.raw & b.raw}; }
RB_INLINE I32 operator|(I32 a, I32 b) { return {a.raw | b.raw}; }
template <int kBits>
RB_INLINE I32 shift_left(I32 a) {
  return {int32_t(uint32_t(a.raw) << kBits)};
}
template <int kBits>
RB_INLINE I32 shift_right(I32 a) {
  return {int32_t(uint32_t(a.raw) >> kBits)};
}

RB_INLINE F32 to_float(I32 a) { return {static_cast<float>(a.raw)}; }
// Ties go to even. ISAs differ past int32 and on NaN, so clamp first.
RB_INLINE I32 round_to_int(F32 a) { return {static_cast<int32_t>(__builtin_lrintf(a.raw))}; }
RB_INLINE F32 bits_as_float(I32 a) { return load(&a.raw); }
RB_INLINE I32 bits_of(F32 a) { return load_int(&a.raw); }

RB_INLINE F32 splat_half(const void* p) { return {half_to_float(read_unaligned<uint16_t>(p))}; }
RB_INLINE F32 load_halves(const void* p) { return splat_half(p); }
RB_INLINE void store_halves(void* p, F32 a) { write_unaligned(p, float_to_half(a.raw)); }

// Unsigned bytes. store_bytes keeps the low byte of each lane.
RB_INLINE I32 load_bytes(const uint8_t* p) { return {*p}; }
RB_INLINE void store_bytes(void* p, I32 a) { write_unaligned(p, static_cast<uint8_t>(a.raw)); }
// Nibbles from `column` on, which is a multiple of kLanes.
RB_INLINE I32 load_nibbles(const uint8_t* row, int64_t column) {
  return {(row[column >> 1] >> (column & 1) * 4) & 15};
}
// A row's last n values, touching no other memory. The other lanes hold junk.
RB_INLINE F32 load_last_floats(const uint8_t* p, int) { return load(p); }
RB_INLINE F32 load_last_halves(const uint8_t* p, int) { return load_halves(p); }
// A row's last n codes. These may read the scale and bias that follow, into the other lanes.
RB_INLINE I32 load_last_bytes(const uint8_t* p, int) { return load_bytes(p); }
RB_INLINE I32 load_last_nibbles(const uint8_t* row, int64_t column, int) { return load_nibbles(row, column); }

}  // namespace rb::RB_ISA
