// Rows of fp32 to fp32, fp16 and min-max int8, and every format back.
#include "base/half.h"
#include "quantize/kernels.h"
#include "simd/rows.h"

namespace rb::RB_ISA {
namespace {

constexpr unsigned kAllLanes = (1u << kLanes) - 1;
constexpr int64_t kPrefetchValues = 512;

RB_INLINE void prefetch_after(const float* values) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(values) + 4 * kPrefetchValues));
}

template <Format kFormat>
int64_t to_floats(const float* values, int64_t rows, int64_t dim, uint8_t* out) {
  constexpr bool kHalves = kFormat == Format::kFp16;
  constexpr float kTooLarge = kHalves ? 65520.0f : __builtin_inff();
  int64_t i = 0;
  for (; i + kLanes <= rows * dim; i += kLanes) {
    prefetch_after(values + i);
    const F32 x = load(values + i);
    if (RB_UNLIKELY(mask_bits(splat(kTooLarge) > abs(x)) != kAllLanes)) break;
    kHalves ? store_halves(out + 2 * i, x) : store(out + 4 * i, x);
  }
  for (; i < rows * dim; ++i) {
    const float x = values[i];
    if (!(__builtin_fabsf(x) < kTooLarge)) return i / dim;
    kHalves ? write_unaligned(out + 2 * i, float_to_half(x)) : write_unaligned(out + 4 * i, x);
  }
  return -1;
}

struct Extent {
  float low, high;
  bool has_nan;
};

RB_INLINE Extent extent_one_by_one(const float* row, int64_t dim) {
  Extent extent{row[0], row[0], false};
  for (int64_t i = 0; i < dim; ++i) {
    extent = {lesser(extent.low, row[i]), larger(extent.high, row[i]), extent.has_nan || row[i] != row[i]};
  }
  return extent;
}

RB_INLINE float lowest_lane(F32 a) {
#if defined(RB_SCALAR)
  return a.raw;
#else
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  store(parts, a);
  Four low = parts[0];
  RB_UNROLL for (int i = 1; i < kLanes / 4; ++i) low = low < parts[i] ? low : parts[i];
  return lesser(lesser(low[0], low[1]), lesser(low[2], low[3]));
#endif
}

// It may also claim a NaN for a row whose sum overflows.
RB_INLINE Extent extent_of(const float* row, int64_t dim) {
  if (dim < kLanes) return extent_one_by_one(row, dim);
  F32 low = load(row + dim - kLanes), high = low, sum = low;
  for (int64_t i = 0; i < dim - kLanes; i += kLanes) {
    prefetch_after(row + i);
    const F32 x = load(row + i);
    low = min(low, x);
    high = max(high, x);
    sum = sum + x;
  }
  return {lowest_lane(low), -lowest_lane(splat(0) - high), mask_bits(sum >= sum) != kAllLanes};
}

RB_INLINE void write_scale_and_bias(uint8_t* to, float scale, float bias) {
  // Which of two zeros is the lower depends on the vector width. Adding zero makes both positive.
  write_unaligned(to, scale + 0.0f);
  write_unaligned(to + 4, bias + 0.0f);
}

// In doubles, for a row whose range, or its inverse, could overflow a float.
__attribute__((noinline)) bool extreme_row_to_int8(const float* row, int64_t dim, uint8_t* out) {
  const auto [low, high, has_nan] = extent_one_by_one(row, dim);
  const double range = double{high} - low;
  if (has_nan || !__builtin_isfinite(range)) return false;
  float scale = static_cast<float>(range / 255);
  // A subnormal scale is coarse, and rounding it down would clip the top of the row.
  if (scale < 0x1p-126f && double{scale} * 255 < range) scale += 0x1p-149f;
  if (!__builtin_isfinite(__builtin_fmaf(255, scale, low))) scale *= 1 - 0x1p-22f;
  for (int64_t i = 0; i < dim; ++i) {
    const double code = lesser(larger((double{row[i]} - low) / scale, 0.0), 255.0);
    out[i] = static_cast<uint8_t>(__builtin_rint(code));
  }
  write_scale_and_bias(out + dim, scale, low);
  return true;
}

RB_INLINE bool row_to_int8(const float* row, int64_t dim, uint8_t* out) {
  const auto [low, high, has_nan] = extent_of(row, dim);
  const float range = high - low;
  if (RB_UNLIKELY(has_nan || !(larger(-low, high) < 0x1p64f) || (range < 0x1p-64f && range != 0))) {
    return extreme_row_to_int8(row, dim, out);
  }
  const F32 bias = splat(low), inverse = splat(range == 0 ? 0 : 255 / range);
  const auto codes = [&](F32 x) __attribute__((always_inline)) { return round_to_int((x - bias) * inverse); };
  if (dim < kLanes) {
    uint8_t bytes[kLanes];
    store_bytes(bytes, codes(load_first(row, static_cast<int>(dim))));
    for (int64_t i = 0; i < dim; ++i) out[i] = bytes[i];
  } else {
    for (int64_t i = 0; i < dim - kLanes; i += kLanes) store_bytes(out + i, codes(load(row + i)));
    store_bytes(out + dim - kLanes, codes(load(row + dim - kLanes)));
  }
  write_scale_and_bias(out + dim, range / 255, low);
  return true;
}

int64_t to_int8(const float* values, int64_t rows, int64_t dim, uint8_t* out) {
  for (int64_t i = 0; i < rows; ++i) {
    if (!row_to_int8(values + i * dim, dim, out + i * row_bytes(Format::kInt8, dim))) return i;
  }
  return -1;
}

void dequantize(const TableView& table, int64_t first, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) decode_row(table, first + i, out + i * table.dim);
}

}  // namespace

extern const QuantizeKernels quantize_kernels = {to_floats<Format::kFp32>, to_floats<Format::kFp16>, to_int8,
                                                 dequantize};

}  // namespace rb::RB_ISA
