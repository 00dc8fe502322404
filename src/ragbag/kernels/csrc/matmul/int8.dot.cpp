// Multiplies quantized rows by int8 weights.
#include "matmul/coding.h"
#include "matmul/dots.h"
#include "matmul/tiles.h"

#if defined(RB_AVX2) && !defined(RB_VNNI)
#define RB_SHORT_SUMS 1
#include "matmul/short_sums.h"
#endif

namespace rb::RB_ISA {
namespace {

using coding::quantize;

#if defined(RB_SHORT_SUMS)
void quantize_and_measure(const MatrixView& matrix, const float* rows, int64_t stride, int64_t count,
                          void* out, int64_t out_stride) {
  quantize<true, false>(matrix, rows, stride, count, out, out_stride);
  const bool measures = matrix.norm_limits && count >= short_sums::kTileRows;
  for (int64_t r = 0; r < count; ++r) {
    int32_t* header = static_cast<int32_t*>(out) + r * out_stride;
    header[offsetof(CodedRow, has_norms) / 4] = measures;
    if (measures) short_sums::measure_groups(header + kMaxLanes, matrix.depth);
  }
}
#endif

// With unsigned weights a sum may wrap on the way. It ends at the signed one, which fits.
template <class Dot>
struct Coded : Dot {
  static constexpr int64_t kBlockWords = 1 << 30;  // an integer sum is never cut
  using Sum = I32;

  static RB_INLINE int64_t words(int64_t depth) { return code_words(depth); }
  static RB_INLINE I32 start(const int32_t* row) { return splat_int(row[offsetof(CodedRow, start) / 4]); }
  static RB_INLINE auto inputs(const int32_t* word, int64_t depth) {
    return Dot::inputs(word + kMaxLanes, plane_words(depth));
  }
  static RB_INLINE F32 finish(I32 sum, const int32_t* row, const MatrixView& matrix, int64_t column,
                              F32 base) {
    const F32 step = splat(read_unaligned<float>(row + offsetof(CodedRow, step) / 4));
    const F32 shift = splat(read_unaligned<float>(row + offsetof(CodedRow, shift) / 4));
    const F32 centred = fma(shift, load(matrix.sums + column), to_float(sum));
    return fma(centred * load(matrix.scales + column), step, base);
  }
};

}  // namespace

extern const Int8Products int8_products = {
    kWeightOffset,
#if defined(RB_SHORT_SUMS)
    {quantize_and_measure, short_sums::multiply<Coded<ReducedDot>>, true},
#else
    {quantize<true, ReducedDot::kWide>, multiply<Coded<ReducedDot>>},
#endif
    {quantize<false, FullDot::kWide>, multiply<Coded<FullDot>>},
};

}  // namespace rb::RB_ISA
