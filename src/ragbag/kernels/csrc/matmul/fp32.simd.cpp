// Multiplies rows by fp32 weights.
#include "matmul/tiles.h"

namespace rb::RB_ISA {
namespace {

struct FloatDot {
  static constexpr int kTileRows = kLanes == 16 || kLanes == 4 ? 4 : 3;
  // A longer sum is made in blocks, whose weights stay in cache. This sets the bits, so all ISAs share it.
  static constexpr int64_t kBlockWords = 512;
  using Sum = F32;
  using Inputs = F32;

  static RB_INLINE int64_t words(int64_t depth) { return depth; }
  static RB_INLINE F32 start(const int32_t*) { return splat(0); }
  static RB_INLINE F32 inputs(const int32_t* word, int64_t) { return splat(read_unaligned<float>(word)); }
  static RB_INLINE F32 weights(const int32_t* words) { return pinned(load(words)); }
  static RB_INLINE F32 add(F32 sum, F32 weights, F32 inputs) { return pinned(fma(weights, inputs, sum)); }
  static RB_INLINE F32 finish(F32 sum, const int32_t*, const MatrixView&, int64_t, F32 base) {
    return base + sum;
  }
};

}  // namespace

extern const Fp32Products fp32_products = {kLanes, {nullptr, multiply<FloatDot>}};

}  // namespace rb::RB_ISA
