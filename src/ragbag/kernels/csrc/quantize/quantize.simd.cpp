// Rows of fp32 to the stored formats, and back.
#include "base/half.h"
#include "quantize/kernels.h"
#include "simd/rows.h"

namespace rb::RB_ISA {
namespace {

int code_of(float value, float scale, float bias, double top) {
  if (scale == 0) return 0;
  return static_cast<int>(__builtin_rint(lesser(larger((double{value} - bias) / scale, 0.0), top)));
}

bool quantize_row(const float* row, int64_t dim, Format format, uint8_t* out) {
  float low = row[0], high = row[0];
  for (int64_t i = 0; i < dim; ++i) {
    if (!__builtin_isfinite(row[i])) return false;
    low = lesser(low, row[i]);
    high = larger(high, row[i]);
  }
  if (format == Format::kFp32) {
    __builtin_memcpy(out, row, 4 * dim);
  } else if (format == Format::kFp16) {
    if (larger(-low, high) >= 65520.0f) return false;
    for (int64_t i = 0; i < dim; ++i) write_unaligned(out + 2 * i, float_to_half(row[i]));
  } else if (format == Format::kInt8) {
    float scale = static_cast<float>((double{high} - low) / 255);
    if (!__builtin_isfinite(__builtin_fmaf(255, scale, low))) scale *= 1 - 0x1p-22f;
    for (int64_t i = 0; i < dim; ++i) out[i] = static_cast<uint8_t>(code_of(row[i], scale, low, 255));
    write_unaligned(out + dim, scale);
    write_unaligned(out + dim + 4, low);
  } else {
    const float bias = half_to_float(float_to_half(low));
    const float scale = half_to_float(float_to_half((high - bias) / 15));
    if (!__builtin_isfinite(bias) || !__builtin_isfinite(scale)) return false;
    for (int64_t i = 0; i < dim; i += 2) {
      const int odd = i + 1 < dim ? code_of(row[i + 1], scale, bias, 15) : 0;
      out[i / 2] = static_cast<uint8_t>(code_of(row[i], scale, bias, 15) | odd << 4);
    }
    write_unaligned(out + (dim + 1) / 2, float_to_half(scale));
    write_unaligned(out + (dim + 1) / 2 + 2, float_to_half(bias));
  }
  return true;
}

int64_t quantize(const float* values, int64_t rows, int64_t dim, Format format, uint8_t* out) {
  for (int64_t i = 0; i < rows; ++i) {
    if (!quantize_row(values + i * dim, dim, format, out + i * row_bytes(format, dim))) return i;
  }
  return -1;
}

void dequantize(const TableView& table, int64_t first, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i) decode_row(table, first + i, out + i * table.dim);
}

}  // namespace

extern const QuantizeKernels quantize_kernels = {quantize, dequantize};

}  // namespace rb::RB_ISA
