// Copies, sums, norms and small products, on rows of floats.
#include "graph/kernels.h"
#include "simd/math.h"

namespace rb::RB_ISA {
namespace {

RB_INLINE int lanes_left(int64_t width, int64_t i) { return int(lesser<int64_t>(width - i, kLanes)); }

// out[i] = value(i) for a row, a vector at a time.
template <class Value>
RB_INLINE void write_row(float* out, int64_t width, const Value& value) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(out + i, value(i));
  if (i < width) store_first(out + i, value(i), int(width - i));
}

// A row is always folded as if vectors had sixteen lanes, which gives every ISA the same order.
constexpr int kFoldLanes = 16, kParts = kFoldLanes / kLanes;
constexpr float kLaneNumbers[kFoldLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// Combines value(i) along a row, into every lane.
template <class Value, class Combine>
RB_INLINE F32 fold_row(int64_t width, float identity, const Value& value, const Combine& combine) {
  F32 parts[kParts];
  RB_UNROLL for (int p = 0; p < kParts; ++p) parts[p] = splat(identity);
  int64_t i = 0;
  for (; i + kFoldLanes <= width; i += kFoldLanes) {
    RB_UNROLL for (int p = 0; p < kParts; ++p) parts[p] = combine(parts[p], value(i + p * kLanes));
  }
  RB_UNROLL for (int p = 0; p < kParts; ++p, i += kLanes) {
    if (i < width)
      parts[p] = select(splat(float(width - i)) > load(kLaneNumbers), combine(parts[p], value(i)), parts[p]);
  }
  RB_UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
    RB_UNROLL for (int p = 0; p < half; ++p) parts[p] = combine(parts[p], parts[p + half]);
  }
  return fold_lanes(parts[0], combine);
}

template <class Value>
RB_INLINE F32 sum_row(int64_t width, const Value& value) {
  return fold_row(width, 0, value, [](F32 a, F32 b) { return a + b; });
}

// Calls each stage(in, out, state) on a few rows before the next stage, since one row alone is a chain of
// operations that leaves the CPU waiting.
template <class... Stages>
RB_INLINE void in_stages(const Block& block, const Stages&... stages) {
  constexpr int64_t kTogether = 8;
  for (int64_t first = 0; first < block.rows; first += kTogether) {
    const int64_t count = lesser(kTogether, block.rows - first);
    F32 states[kTogether][2];
    const auto run = [&](const auto& stage) __attribute__((always_inline)) {
      for (int64_t r = 0; r < count; ++r)
        stage(block.in + (first + r) * block.in_stride, block.out + (first + r) * block.out_stride,
              states[r]);
    };
    (run(stages), ...);
  }
}

void copy(const Block& shared, int64_t in_step) {
  const Block block = shared;
  const float* in = block.in;
  float* out = block.out;
  for (int64_t r = 0; r < block.rows; ++r, in += block.in_stride, out += block.out_stride) {
    if (in_step == 1) {
      write_row(out, block.width, [&](int64_t i) { return load(in + i); });
    } else if (in_step == 0) {
      write_row(out, block.width, [value = splat(*in)](int64_t) { return value; });
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < block.width; ++i) out[i] = in[i * in_step];
    }
  }
}

void softmax(const Block& shared) {
  const Block block = shared;
  const int64_t width = block.width;
  in_stages(
      block,
      [&](const float* in, float*, F32* state) {
        const auto larger = [](F32 a, F32 b) { return max(b, a); };
        state[0] = fold_row(width, -kInfinity, [&](int64_t i) { return load(in + i); }, larger);
      },
      [&](const float* in, float* out, F32* state) {
        state[1] = splat(1) / sum_row(width, [&, top = state[0]](int64_t i) {
                     const F32 power = exp_of_negative(load(in + i) - top);
                     store_first(out + i, power, lanes_left(width, i));
                     return power;
                   });
      },
      [&](const float*, float* out, F32* state) {
        write_row(out, width, [&, scale = state[1]](int64_t i) { return load(out + i) * scale; });
      });
}

void layer_norm(const Block& shared, float eps) {
  const Block block = shared;
  const int64_t width = block.width;
  const F32 count = splat(float(width));
  in_stages(
      block,
      [&](const float* in, float*, F32* state) {
        state[0] = sum_row(width, [&](int64_t i) { return load(in + i); }) / count;
      },
      [&](const float* in, float*, F32* state) {
        const F32 squares = sum_row(width, [&, mean = state[0]](int64_t i) {
          const F32 deviation = load(in + i) - mean;
          return deviation * deviation;
        });
        state[1] = splat(1) / sqrt(squares / count + splat(eps));
      },
      [&](const float* in, float* out, F32* state) {
        write_row(out, width, [&, mean = state[0], scale = state[1]](int64_t i) {
          return (load(in + i) - mean) * scale;
        });
      });
}

void sum_rows(const Block& shared) {
  const Block block = shared;
  for (int64_t r = 0; r < block.rows; ++r) {
    const float* in = block.in + r * block.in_stride;
    block.out[r * block.out_stride] =
        first_lane(sum_row(block.width, [&](int64_t i) { return load(in + i); }));
  }
}

template <int kVectors>
RB_INLINE void sum_columns_from(const Block& block, int64_t column) {
  for (; column + (kVectors - 1) * kLanes < block.width; column += kVectors * kLanes) {
    F32 sums[kVectors];
    RB_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = splat(0);
    for (int64_t r = 0; r < block.rows; ++r) {
      RB_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] =
          sums[v] + load(block.in + r * block.in_stride + column + v * kLanes);
    }
    RB_UNROLL for (int v = 0; v < kVectors; ++v)
        store_first(block.out + column + v * kLanes, sums[v], lanes_left(block.width, column + v * kLanes));
  }
  if constexpr (kVectors > 1) sum_columns_from<kVectors / 2>(block, column);
}

void sum_columns(const Block& block) { sum_columns_from<4>(Block(block), 0); }

template <int kRows, int kVectors>
RB_INLINE void multiply_rows(const MatrixProduct& p, int64_t column, int64_t row) {
  const int last_lanes = lanes_left(p.n, column + (kVectors - 1) * kLanes);
  for (; row + kRows <= p.m; row += kRows) {
    F32 sums[kRows][kVectors];
    RB_UNROLL for (int r = 0; r < kRows; ++r) {
      RB_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = splat(0);
    }
    const float *left = p.left + row * p.left_stride, *right = p.right + column;
    for (int64_t k = 0; k < p.k; ++k, left += p.left_step, right += p.right_stride) {
      F32 rights[kVectors];
      RB_UNROLL for (int v = 0; v < kVectors; ++v) rights[v] = load(right + v * kLanes);
      RB_UNROLL for (int r = 0; r < kRows; ++r) {
        const F32 factor = splat(left[r * p.left_stride]);
        RB_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(factor, rights[v], sums[r][v]);
      }
    }
    RB_UNROLL for (int r = 0; r < kRows; ++r) {
      float* out = p.out + (row + r) * p.out_stride + column;
      RB_UNROLL for (int v = 0; v < kVectors - 1; ++v) store(out + v * kLanes, sums[r][v]);
      store_first(out + (kVectors - 1) * kLanes, sums[r][kVectors - 1], last_lanes);
    }
  }
  if constexpr (kRows > 1) multiply_rows<(kRows + 1) / 2, kVectors>(p, column, row);
}

void multiply(const MatrixProduct& shared) {
  const MatrixProduct product = shared;
  int64_t column = 0;
  for (; product.m == 1 && column + 3 * kLanes < product.n; column += 4 * kLanes)
    multiply_rows<1, 4>(product, column, 0);
  for (; column + kLanes < product.n; column += 2 * kLanes) multiply_rows<6, 2>(product, column, 0);
  if (column < product.n) multiply_rows<8, 1>(product, column, 0);
}

}  // namespace

extern const RowKernels row_kernels = {copy, softmax, layer_norm, sum_rows, sum_columns, multiply};

}  // namespace rb::RB_ISA
